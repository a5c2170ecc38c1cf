"""Random programs on random meshes give exactly the numbers of ``jax.jit``."""

import contextlib
import functools
import random

import jax
import pytest

import autoshard
from tests.harness import assert_same, eager_mesh, random_plans
from tests.random_steps import MESHES, random_step


def check_seed(seed, solved):
    mesh = eager_mesh(*random.Random(seed).choice(MESHES))
    fn, args = random_step(seed, mesh.jax_mesh)
    with contextlib.nullcontext() if solved else random_plans(seed):
        got = autoshard.parallelize(fn, mesh)(*args)
    assert_same(got, jax.jit(functools.partial(fn, annotated=False))(*args), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*splittable")
@pytest.mark.parametrize("solved", [True, False], ids=["solved", "random plans"])
def test_random_programs_on_random_meshes(solved, thorough):
    for seed in range(solved, 400 if thorough else 12, 2):
        check_seed(seed, solved)
