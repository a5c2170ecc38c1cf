"""Each reshard moves the right data, and XLA's partitioner emits exactly the collectives that were priced."""

import itertools
import random

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autoshard
from tests.harness import assert_collectives_as_planned, assert_same, counts, eager_mesh, normal

MESHES = [(8,), (2, 4), (2, 3), (2, 2, 2)]


def specs(names, rank):
    """Every layout, with every order of the axes that share a dimension."""
    for owners in itertools.product([None, *range(rank)], repeat=len(names)):
        shares = [[name for name, owner in zip(names, owners) if owner == dim] for dim in range(rank)]
        for dims in itertools.product(*map(itertools.permutations, shares)):
            yield P(*(axes or None for axes in dims))


def sample(cases, count, thorough):
    cases = list(cases)
    return random.Random(0).sample(cases, min(10 * count if thorough else count, len(cases)))


def mesh_of(shape):
    return eager_mesh(*shape, memory_bandwidth=1e12, bandwidth=[1e9 * 3**i for i in range(len(shape))])


def assert_plan_is_program(step, args, capfd):
    audit = assert_collectives_as_planned(step, *args)
    assert audit.compiled.counts.keys() == audit.predicted.counts.keys()
    assert audit.compiled.bytes_sent == pytest.approx(audit.predicted.bytes_sent)
    assert "involuntary" not in capfd.readouterr().err.lower()


@pytest.mark.parametrize("shape", MESHES)
def test_between_any_two_layouts(shape, capfd, thorough):
    mesh = mesh_of(shape)
    sources, targets = zip(*sample(itertools.product(specs(mesh.axis_names, 2), repeat=2), 48, thorough))
    step = autoshard.parallelize(lambda xs: xs, mesh, in_shardings=(list(sources),), out_shardings=list(targets))
    x = normal(24, 48)
    for got, spec in zip(step([x] * len(sources)), targets):
        assert got.sharding.is_equivalent_to(NamedSharding(mesh.jax_mesh, spec), 2)
        for shard in got.addressable_shards:
            np.testing.assert_array_equal(shard.data, x[shard.index])
    assert_plan_is_program(step, [[x] * len(sources)], capfd)
    kinds = {"all-gather", "all-to-all"} | ({"collective-permute"} if len(shape) > 1 else set())
    assert kinds == set(counts(step.plan([x] * len(sources))))


@pytest.mark.parametrize("shape", MESHES)
def test_from_any_partial_sum_to_any_layout(shape, capfd, thorough):
    mesh = mesh_of(shape)
    split_sums = [spec for spec in specs(mesh.axis_names, 3) if spec[0]]
    sources, targets = zip(*sample(itertools.product(split_sums, specs(mesh.axis_names, 2)), 32, thorough))
    step = autoshard.parallelize(
        lambda xs: [x.sum(0) for x in xs], mesh, in_shardings=(list(sources),), out_shardings=list(targets)
    )
    x = normal(48, 24, 24)
    for got in step([x] * len(sources)):
        for shard in got.addressable_shards:
            assert_same(shard.data, x.sum(0)[shard.index])
    assert_plan_is_program(step, [[x] * len(sources)], capfd)
    assert {"all-reduce", "reduce-scatter"} <= set(counts(step.plan([x] * len(sources))))


@pytest.mark.parametrize(
    ("source", "target", "kind", "share"),
    [
        (P("y"), P(), "all-gather", 3 / 4),
        (P(("x", "y")), P(), "all-gather", 7 / 8),
        (P("y"), P(None, "y"), "all-to-all", 3 / 16),
        (P(("y", "x")), P(("x", "y")), "collective-permute", 1 / 8),
        (P(), P("x", "y"), None, 0),
    ],
)
def test_takes_the_one_collective_that_does_it(source, target, kind, share):
    x = normal(64, 64)
    plan = autoshard.parallelize(lambda x: x, eager_mesh(2, 4), in_shardings=source, out_shardings=target).plan(x)
    assert counts(plan) == ({kind: 1} if kind else {})
    assert plan.bytes_sent == pytest.approx(share * x.nbytes)


def test_the_slow_link_carries_only_a_share_of_a_sum():
    x = normal(8, 64, 64)
    mesh = eager_mesh(2, 4, bandwidth=(1e6, 1e9), memory_bandwidth=1e15, latency=0)
    plan = autoshard.parallelize(lambda x: x.sum(0), mesh, in_shardings=P(("x", "y")), out_shardings=P()).plan(x)
    assert plan.step_time == pytest.approx(x[0].nbytes * (1.5 / 1e9 + 0.25 / 1e6), rel=1e-3)


def test_a_gather_and_the_slice_back_both_disappear():
    def there_and_back(x):
        return jax.lax.with_sharding_constraint(jax.lax.with_sharding_constraint(x, P()), P("x")) * 2

    step = autoshard.parallelize(there_and_back, eager_mesh(8), in_shardings=P("x"))
    assert_same(step(normal(64, 8)), normal(64, 8) * 2)
    assert step.audit(normal(64, 8)).compiled.bytes_sent == 0
