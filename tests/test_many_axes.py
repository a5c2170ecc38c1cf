"""Meshes whose pins tell more axes apart than the full search can take."""

import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import autoshard
from autoshard.ir import Type
from autoshard.layout import Grid
from autoshard.search.costs import CostModel
from autoshard.search.direct_routes import DirectRouter
from autoshard.search.routes import Router
from tests.harness import gpu_mesh, struct


def routers(*shape):
    grid, costs = Grid(shape, [(axis,) for axis in range(len(shape))]), CostModel(gpu_mesh(*shape))
    return DirectRouter(grid, costs), Router(grid, costs)


@pytest.mark.parametrize("is_wide", [False, True])
def test_a_direct_route_takes_real_steps_and_costs_what_the_solver_is_told(is_wide):
    (router, _), type = routers(2, 3, 2, 2, 4), Type((96, 96, 96), "bf16")
    layouts = router.grid.layouts(type.shape, partial=True, any_order=True)
    sources, targets = (random.Random(seed).sample(layouts, 25) for seed in (0, 1))
    prices = router.seconds(type, sources, targets, is_wide)
    for (i, source), (j, target) in itertools.product(enumerate(sources), enumerate(targets)):
        steps = router.route(type, source, target)
        assert [source, *(step.after for step in steps)] == [*(step.before for step in steps), target]
        for step in steps:
            if step.kind == "collective_permute":
                assert router.grid.local(type, step.before) == router.grid.local(type, step.after)
            else:
                assert step in router._moves(step.before)
        costs = [router._step_cost(step, is_wide) for step in steps]
        assert prices[i, j] == pytest.approx(sum(fixed + rate * type.nbytes for fixed, rate in costs))


def test_direct_routes_are_seldom_much_longer_than_the_shortest():
    type, (direct, shortest) = Type((4096, 4096), "f32"), routers(2, 2, 2)
    layouts = direct.grid.layouts(type.shape)
    ratios = (direct.seconds(type, layouts, layouts) + 1e-9) / (shortest.seconds(type, layouts, layouts) + 1e-9)
    assert ratios.min() > 0.999 and np.median(ratios) < 1.1


def attention(weights, x):
    q, k, v = (jnp.einsum("bsd,dhe->bshe", x, w) for w in weights[:3])
    mixed = jnp.einsum("bhst,bthe->bshe", jax.nn.softmax(jnp.einsum("bshe,bthe->bhst", q, k)), v)
    return jnp.einsum("bshe,hed->bsd", mixed, weights[3])


def test_five_pinned_axes_share_the_work_with_few_strategies():
    mesh = autoshard.DeviceMesh((2,) * 5, tuple("abcde"), hardware=gpu_mesh(2, bandwidth=1e13, latency=0).hardware)
    pins = ([P("b", "d")] * 3 + [P("d", None, "b")], P(("a", "b"), "c", "e"))
    args = [struct(4096, 32, 128)] * 3 + [struct(32, 128, 4096)], struct(64, 2048, 4096)
    plan = autoshard.parallelize(attention, mesh, in_shardings=pins).plan(*args)
    alone = autoshard.parallelize(attention, gpu_mesh(1, memory=1e13)).plan(*args)
    assert plan.step_time < 1.1 * alone.step_time / 32
    assert max(len(node.strategies) for node in plan.search.folded.space.nodes) < 256
    assert plan.arguments[-1].spec == pins[1]


def test_too_many_pinned_axes_are_refused():
    mesh = gpu_mesh(*[2] * 9)
    with pytest.raises(autoshard.AutoshardError, match="9 mesh axes apart, and the limit is 8"):
        autoshard.parallelize(jnp.sin, mesh, in_shardings=P(*mesh.axis_names)).plan(struct(*[2] * 9))
