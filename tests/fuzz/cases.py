"""A seed picks a kind of program, a mesh, pins, and whether the solver or dice choose the plan."""

import contextlib
import random
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import autoshard
from autoshard import layout
from tests.fuzz.moves import MoveWriter, check_bits
from tests.fuzz.steps import OddNumberWriter, Writer, random_step
from tests.fuzz.sums import check_accuracy, random_sums
from tests.harness import assert_same, eager_mesh, random_plans

KINDS = ("whole numbers", "odd numbers", "moves", "sums")
MESHES = (
    *[(2,), (3,), (5,), (7,), (8,), (2, 2), (2, 3), (3, 2), (2, 4), (4, 2), (1, 8), (6, 1)],
    *[(2, 2, 2), (2, 2, 2), (2, 1, 3), (1, 2, 2, 2)],
)
_NARROW = (jnp.bfloat16, jnp.float16)
_TYPES = {"moves": (*_NARROW, jnp.float8_e5m2, jnp.float32), "sums": (*_NARROW, *_NARROW, jnp.float32)}


def check_seed(seed):
    """Runs one case, and returns its plan."""
    rng, kind = random.Random(f"case {seed}"), KINDS[seed % len(KINDS)]
    mesh = eager_mesh(*rng.choice([shape for shape in MESHES if kind != "sums" or 24 % np.prod(shape) == 0]))
    x64 = rng.random() < 0.2
    dtype = np.dtype(jnp.float64 if x64 and rng.random() < 0.7 else rng.choice(_TYPES.get(kind, [jnp.float32])))
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(jax.enable_x64(x64))
        if rng.random() < 0.7:
            stack.enter_context(random_plans(seed))
        if rng.random() < 0.25:  # eight devices have too few axes for the search of larger meshes to begin by itself
            stack.enter_context(mock.patch.multiple(layout, MAX_AXES=1))
        if kind == "sums":
            fn, args = random_sums(seed, dtype)
        else:
            writer = {"whole numbers": Writer, "odd numbers": OddNumberWriter, "moves": MoveWriter}[kind]
            fn, args = random_step(seed, mesh.jax_mesh, writer, dtype, rng.randint(2, 7 if writer is Writer else 4))
        pins = [jax.tree.map(lambda x: _pin(rng, mesh, x), side) for side in (args, jax.eval_shape(fn, *args))]
        if kind == "sums" and rng.random() < 0.6:
            pins[0][0] = jax.P(None, tuple(rng.sample(mesh.axis_names, len(mesh.shape))))
        step = autoshard.parallelize(fn, mesh, in_shardings=tuple(pins[0]), out_shardings=pins[1])
        got = step(*args)
        if kind == "sums":
            check_accuracy(got, fn, args)
        elif kind == "moves":
            check_bits(got, fn, args, dtype)
        else:
            assert_same(got, jax.jit(lambda *args: fn(*args, annotated=False))(*args), rtol=0, atol=0)
        return step.plan(*args)


def is_split(plan):
    """Whether some op, and not only an argument or a result, works on shards."""
    search = plan.search
    strategies = map(search.assignment.strategy, search.folded.space.node_of)
    return any(any(x.dims) or x.partial for strategy in strategies for x in strategy.operands + strategy.results)


def _pin(rng, mesh, x):
    """Mostly none. Axes come in any order."""
    if not x.size or not x.shape or rng.random() < 0.7:
        return None
    dims, left = [[] for _ in x.shape], list(x.shape)
    for name, size in rng.sample(list(zip(mesh.axis_names, mesh.shape)), len(mesh.shape)):
        if fitting := [d for d, n in enumerate(left) if n % size == 0]:
            dim = rng.choice(fitting)
            dims[dim].append(name)
            left[dim] //= size
    return jax.P(*(tuple(names) or None for names in dims))
