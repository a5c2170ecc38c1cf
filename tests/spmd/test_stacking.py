import re

import jax
import pytest
from jax import P

import autoshard
from tests.harness import assert_collectives_as_planned, assert_same, eager_mesh, normal


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("kind", ["all-gather", "reduce-scatter"])
def test_collectives_run_on_row_major_tensors_whichever_dimension_they_split(kind, dim):
    split = P(*[None] * dim, ("y", "x"))
    if kind == "all-gather":
        fn, x, pins = lambda x: x, normal(8, 16, 24), {"in_shardings": (split,), "out_shardings": P()}
    else:
        pins = {"in_shardings": (P(("x", "y")),), "out_shardings": split}
        fn, x = lambda x: x.sum(0), normal(32, 8, 16, 24)
    step = autoshard.parallelize(fn, eager_mesh(2, 4, bandwidth=1e6), **pins)
    assert_same(step(x), jax.jit(fn)(x))
    orders = re.findall(rf"\{{([\d,]+)\}} {kind}\(", step.lower(x).compile().as_text())
    assert orders and set(orders) <= {"3,2,1,0", "2,1,0"}
    assert_collectives_as_planned(step, x)
