import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.experimental.custom_partitioning import custom_partitioning

import autoshard
from tests.harness import check, check_random_plans, counts, eager_mesh, kernel_shapes, normal

X, W = normal(8, 16), normal(16, 24)


def partitioned(fn, rule, partition, **options):
    wrapped = custom_partitioning(fn)
    wrapped.def_partition(partition, sharding_rule=rule, **options)
    return wrapped


def as_asked(fn):
    return lambda mesh, args, result: (mesh, fn, result.sharding, tuple(x.sharding for x in args))


def sorted_on_host(x):
    return jax.pure_callback(np.sort, x, x)


def by_rows(mesh, args, result):
    """Takes back the split of the last dimension, which the rule lets through."""
    rows = NamedSharding(mesh, P(args[0].sharding.spec[0]))
    return mesh, sorted_on_host, rows, (rows,)


def summing(mesh, args, result):
    axes = args[0].sharding.spec[1]
    return as_asked(lambda x, w: jax.lax.psum(x @ w, axes) if axes else x @ w)(mesh, args, result)


def refusing(mesh, args, result):
    if args[0].sharding.spec[1]:
        raise ValueError("not along the rows")
    return as_asked(sorted_on_host)(mesh, args, result)


matmul = partitioned(lambda x, w: x @ w, "i k, k j -> i j", summing, reduction_factors=("k",))
CASES = {
    "whole factors": partitioned(
        sorted_on_host, "i j -> i j", as_asked(sorted_on_host), need_replication_factors=("j",)
    ),
    "a callback that overrules": partitioned(sorted_on_host, "... j -> ... j", by_rows),
    "a callback that refuses": partitioned(sorted_on_host, lambda mesh, *types: "i j -> i j", refusing),
}


@pytest.mark.parametrize("name", CASES)
def test_the_callback_has_the_last_word(name):
    assert kernel_shapes(check(CASES[name], X)) == [(1, 16)]
    check_random_plans(CASES[name], X)


def test_the_collectives_inside_are_in_the_plan():
    pins = {"in_shardings": (P(None, ("x", "y")), P(("x", "y"))), "out_shardings": P()}
    mesh = eager_mesh(2, 4, flops=1e6, bandwidth=1e9, latency=1e-4)
    assert counts(check(matmul, X, W, mesh=mesh, **pins)) == {"all-reduce": 1}
    step = autoshard.parallelize(matmul, mesh, **pins)
    assert kernel_shapes(step.plan(X, W)) == [(8, 24)] and step.audit(X, W).agrees
    check_random_plans(matmul, X, W)


def test_a_sum_that_the_callback_forgets_to_finish_is_not_split():
    check_random_plans(partitioned(lambda x, w: x @ w, "i k, k j -> i j", as_asked(jnp.dot)), X, W, seeds=range(6))


@pytest.mark.parametrize(
    ("rule", "partition"), [("i j -> i j", None), (None, by_rows), ("i j -> i j", lambda *_: 1 / 0)]
)
def test_without_a_rule_or_a_callback_that_works_its_ops_are_split(rule, partition):
    plan = check(partitioned(lambda x: jnp.sin(x), rule, partition), X)
    assert not kernel_shapes(plan) and not plan.in_shardings[0].is_fully_replicated
