import pytest

from autoshard.ir import Type
from autoshard.ops import record_named
from autoshard.search.costs import CostModel
from tests.harness import eager_mesh

KB = Type((250,), "f32")


def costs(**figures):
    return CostModel(eager_mesh(2, 4, flops=1e3, memory_bandwidth=1e3, bandwidth=(1, 10), latency=(5, 1), **figures))


@pytest.mark.parametrize(
    ("name", "flops", "figures", "seconds"),
    [
        ("add", 0, {}, 1),
        ("transpose", 0, {}, 0),
        ("transpose", 0, {"op_factors": {"transpose": 2}}, 2),
        ("dot_general", 1e3, {}, 3),
        ("dot_general", 8e3, {}, 8),
        ("dot_general", 8e3, {"matmul_bandwidth": 1e2}, 38),
        ("convolution", 8e3, {"op_factors": {"convolution": 2}}, 16),
        ("reduce", 0, {}, 1),
        ("reduce", 0, {"read_bandwidth": 5e2}, 5),
    ],
)
def test_the_time_of_an_op(name, flops, figures, seconds):
    assert costs(**figures).seconds([record_named(name).traffic(name, [KB, KB], [KB], flops)]) == pytest.approx(seconds)


def test_a_slow_link_carries_only_what_the_fast_one_left():
    assert costs().over("all_reduce", (0, 1)) == pytest.approx((6, 1.5 / 10 + 0.25 / 1, 1.75))


def test_a_factor_for_the_axes_wins_over_one_for_the_kind():
    model = costs(collective_factors={"all-gather": (2, 2), "all-gather 1": (3, 4)})
    assert model.over("all_gather", (0,)) == pytest.approx((10, 1, 0.5))
    assert model.over("all_gather", (1,)) == pytest.approx((3, 0.3, 0.75))
    assert model.over("all_reduce", (1,)) == costs().over("all_reduce", (1,))
