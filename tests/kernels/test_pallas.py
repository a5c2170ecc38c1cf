"""Pallas calls are run by its interpreter here. tests/accelerators/ compiles them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention as flash
from jax.experimental.pallas.ops.tpu import splash_attention as splash

import autoshard
from autoshard.kernels.pallas import PallasCall
from autoshard.ops.kernel import call_of
from tests.harness import assert_same, check, check_random_plans, device_ops, eager_mesh, kernel_shapes, normal, struct

pytestmark = pytest.mark.filterwarnings("ignore:.*splittable")
X, W = normal(32, 16), normal(16, 32)
ROWS, TILES = pl.BlockSpec((4, 16), lambda i: (i, 0)), pl.BlockSpec((4, 4), lambda i, j: (i, j))


def call(kernel, grid=(8,), ins=(ROWS,), out=ROWS, shape=X.shape, **options):
    return pl.pallas_call(
        kernel, struct(*shape), grid=grid, in_specs=list(ins), out_specs=out, interpret=True, **options
    )


def double(x, out):
    out[...] = 2 * x[...]


def add(x, y, out):
    out[...] = x[...] + y[...]


def numbered(x, out):
    out[...] = x[...] * pl.program_id(0) + pl.num_programs(0) + 10 * pl.program_id(1)


def matmul(x, w, out):
    @pl.when(pl.program_id(2) == 0)
    def _():
        out[...] = jnp.zeros_like(out)

    out[...] += x[...] @ w[...]


def running_sum(restarts):
    def kernel(x, out, total):
        @pl.when(pl.program_id(0) % restarts == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        total[...] += x[...]
        out[...] = total[...]

    return call(kernel, scratch_shapes=[pltpu.VMEM((4, 16), jnp.float32)])


def through_scratch(x, out, copy):
    copy[...] = x[...]
    out[...] = copy[...] ** 2


def delayed(x, out, last):
    before = jax.ref.swap(last, ..., x[...])
    out[...] = jnp.where(pl.program_id(0) == 0, 0, before)


def looked_up(x):
    def kernel(order, x, out):
        out[...] = x[...] + order[pl.program_id(0)]

    source, target = pl.BlockSpec((4, 16), lambda i, order: (order[i], 0)), pl.BlockSpec((4, 16), lambda i, _: (i, 0))
    spec = pltpu.PrefetchScalarGridSpec(num_scalar_prefetch=1, grid=(8,), in_specs=[source], out_specs=target)
    return pl.pallas_call(kernel, struct(32, 16), grid_spec=spec, interpret=True)(jnp.argsort(x[:8, 0]), x)


def by_id(x, out):
    out[...] = x[pl.ds(28 - 4 * pl.program_id(0), 4)]


MATMUL = [
    pl.BlockSpec((8, 8), index) for index in (lambda i, j, k: (i, k), lambda i, j, k: (k, j), lambda i, j, k: (i, j))
]
#: Each with the number of parts that its grid can be cut into.
CASES = {
    "rows": (8, call(double), X),
    "ids": (32, call(numbered, (8, 4), [TILES], TILES), X),
    "ids under vmap": (64, jax.vmap(call(numbered, (8, 4), [TILES], TILES)), normal(2, 32, 16)),
    "an accumulating dimension": (16, call(matmul, (4, 4, 2), MATMUL[:2], MATMUL[2], (32, 32)), X, W),
    "shared blocks": (4, call(add, ins=[ROWS, pl.BlockSpec((4, 16), lambda i: (i // 2, 0))]), X, X[:16]),
    "reversed blocks": (8, call(add, ins=[ROWS, pl.BlockSpec((4, 16), lambda i: (7 - i, 0))]), X, 2 * X),
    "a table of blocks": (8, looked_up, X),
    "a whole operand": (8, call(by_id, ins=[pl.BlockSpec((32, 16), lambda i: (0, 0))]), X),
    "in place": (32, call(numbered, (8, 4), [TILES], TILES, input_output_aliases={0: 0}), X),
    "scratch within a step": (8, call(through_scratch, scratch_shapes=[pltpu.VMEM((4, 16), jnp.float32)]), X),
    "scratch that restarts": (8, running_sum(1), X),
    "scratch that is carried": (1, running_sum(8), X),
    "scratch that is swapped": (1, call(delayed, scratch_shapes=[pltpu.VMEM((4, 16), jnp.float32)]), X),
    "reversed results": (1, call(double, out=pl.BlockSpec((4, 16), lambda i: (7 - i, 0))), X),
    "a short last block": (1, call(double, shape=(30, 16)), X[:30]),
}


def parts_of(plan):
    return [int(np.prod(call_of(op).kernel.rule.sizes)) for op in device_ops(plan, "autoshard.kernel")]


@pytest.mark.parametrize("name", CASES)
def test_a_grid_is_cut_where_that_is_safe(name, thorough):
    parts, *case = CASES[name]
    assert parts_of(check(*case)) == [parts]
    check_random_plans(*case, seeds=range(0 if parts == 1 else 20 if thorough else 2))


def test_without_scalar_operands_the_ids_come_as_a_block(monkeypatch):
    """As on a GPU, where an index map cannot be told its place in the whole grid."""
    monkeypatch.setattr(PallasCall, "prefetches", False)
    check_random_plans(*CASES["in place"][1:])
    assert parts_of(check(*CASES["reversed blocks"][1:])) == [1]


@pytest.mark.parametrize("name", ["ids", "scratch that is carried"])
def test_under_a_mesh_and_after_a_constraint(name):
    mesh, (_, fn, x) = eager_mesh(2, 4), CASES[name]
    rows = jax.NamedSharding(mesh.jax_mesh, jax.P("x"))
    step = autoshard.parallelize(lambda x: fn(jax.lax.with_sharding_constraint(x, rows)), mesh)
    assert_same(step(x), fn(x))
    want = fn(x)
    with jax.set_mesh(mesh.jax_mesh):
        assert_same(step(x), want)


def test_a_kernel_that_stays_whole_is_priced_noted_and_warned_of_once():
    step = autoshard.parallelize(running_sum(8), eager_mesh(8))
    with pytest.warns(UserWarning, match="Pallas kernel kernel runs replicated.*autoshard.splittable") as caught:
        plan = step.plan(X)
        step(X)
    assert len(caught) == 1 and "runs replicated" in plan.notes[0].text
    assert plan.step_time == pytest.approx(2 * X.nbytes / 1e8)


def test_the_price_is_the_kernels_estimate_or_else_its_matmuls():
    def seconds(**options):
        fn = call(matmul, (4, 4, 2), MATMUL[:2], MATMUL[2], (32, 32), **options)
        return autoshard.parallelize(fn, eager_mesh(2, 4, memory_bandwidth=1e12)).plan(X, W).step_time

    assert seconds() == pytest.approx(2 * 32 * 16 * 32 / 8 / 1e8)
    assert seconds(cost_estimate=pl.CostEstimate(flops=10**8, bytes_accessed=1, transcendentals=0)) == pytest.approx(
        1 / 8
    )


def splash_gradient(heads, length, **options):
    masks = [splash.LocalMask((length, length), (64 * (1 + head % 3), 0), 0) for head in range(heads)]
    attend = splash.make_splash_mha(splash.MultiHeadMask(masks), head_shards=1, q_seq_shards=1, **options)
    return jax.grad(lambda q, k, v: jnp.sum(jax.vmap(attend)(q, k, v) ** 2), (0, 1, 2))


def test_splash_attention_with_grouped_heads_and_a_mask_for_each():
    q, k = normal(2, 4, 256, 128, scale=0.2), normal(2, 2, 256, 128, scale=0.2)
    plan = check(splash_gradient(4, 256, interpret=True), q, k, k + 1, mesh=eager_mesh(2, 4), in_shardings=jax.P("x"))
    # In jax 0.10 its scratch memory is among its results, which only the batch picks blocks of.
    assert parts_of(plan) == [8 if jax.__version_info__ >= (0, 11) else 2] * 3


def test_flash_attention_is_planned_for_a_tpu_by_batch_and_heads_rather_than_by_causal_rows():
    blocks = flash.BlockSizes.get_default(2, 4, 1024, 1024, 128)
    attend = functools.partial(flash.flash_attention, causal=True, block_sizes=blocks)
    fn = jax.grad(lambda *qkv: jnp.sum(attend(*qkv) ** 2), (0, 1, 2))
    plan = autoshard.parallelize(fn, eager_mesh(2, 4, platform="tpu")).plan(*[struct(2, 4, 1024, 128)] * 3)
    assert kernel_shapes(plan) == [(1, 1, 1024, 128)] * 3


def test_simulated_devices_say_that_they_lack_a_tpus_kernel_and_a_snapshot_keeps_it(tmp_path):
    step, args = (
        autoshard.parallelize(flash.flash_attention, eager_mesh(2, 4, platform="tpu")),
        [struct(2, 4, 128, 128)] * 3,
    )
    with pytest.raises(autoshard.AutoshardError, match=r'cannot be lowered for cpu.*devices="absent"'):
        step.audit(*args)
    step.snapshot(tmp_path / "step.zip", args, include_args=False)
    assert b'"platform": "tpu"' in (tmp_path / "step.zip").read_bytes()
