import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from autoshard.passes import simplify_algebra
from tests.passes.harness import floats, rewritten

F16, F32 = jnp.float16, jnp.float32


def reduce_rows(x, start, combine):
    """Always a reduce op. JAX itself may lower a sum or maximum that it recognises to a reshape."""
    return lax.reduce(x, start, lambda a, b: combine(a, b), [1])


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: x + -0.0, "add(a, -0.0) -> a"),
        (lambda x: x - 0.0, "subtract(a, 0.0) -> a"),
        (lambda x: 1.0 * x / 1.0, "divide(multiply(1.0, a), 1.0) -> a"),
        (lambda x: jnp.maximum(-np.inf, x), "maximum(-inf, a) -> a"),
        (lambda x: lax.min(x, x), "minimum(a, a) -> a"),
        (lambda x: lax.neg(-x), "negate(negate(a)) -> a"),
        (lambda x: lax.select(x > 0, x, x), "select(compare(a, 0.0), a, a) -> a"),
        (lambda x: lax.select(jnp.zeros(x.shape, bool), x, -x), "select(0, a, negate(a)) -> negate(a)"),
        (lambda x: lax.complex(x, -x).imag, "imag(complex(a, negate(a))) -> negate(a)"),
        (lambda x: x.astype(F16).astype(F32).astype(F16), "convert(convert(convert(a))) -> convert(a)"),
        (lambda x: x + 0.0, "add(a, 0.0)"),
        (lambda x: x - -0.0, "subtract(a, -0.0)"),
        (lambda x: 0.0 - x, "subtract(0.0, a)"),
        (lambda x: x * 0.0, "multiply(a, 0.0)"),
        (lambda x: x - x, "subtract(a, a)"),
        (lambda x: x / x, "divide(a, a)"),
        (lambda x: 1.0 / x, "divide(1.0, a)"),
        (lambda x: x == x, "compare(a, a)"),
        (lambda x: x.astype(F16).astype(F32), "convert(convert(a))"),
        (lambda x: lax.complex(x, x) + 0j, "add(complex(a, a), 0.0)"),
    ],
)
def test_floats(fn, expected):
    assert rewritten(simplify_algebra, fn, floats(2, 3)) == expected


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: x + 0, "add(a, 0) -> a"),
        (lambda x: x * 0, "multiply(a, 0) -> 0"),
        (lambda x: x & -1, "and(a, -1) -> a"),
        (lambda x: x | -1, "or(a, -1) -> -1"),
        (lambda x: (x > 0) & True, "and(compare(a, 0), 1) -> compare(a, 0)"),
        (lambda x: lax.iota(np.int32, 6) < 6, "compare(iota, 6) -> 1"),
        (lambda x: lax.iota(np.int32, 6) < 0, "compare(iota, 0) -> 0"),
        (lambda x: lax.iota(np.int32, 6) < 5, "compare(iota, 5)"),
        (lambda x: x & 1, "and(a, 1)"),
        (lambda x: x | 1, "or(a, 1)"),
    ],
)
def test_integers(fn, expected):
    assert rewritten(simplify_algebra, fn, np.arange(-3, 3, dtype=np.int32)) == expected


def spread(x):
    return lax.broadcast(x, (4,))


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: x.reshape(6).reshape(3, 2), "reshape(reshape(a)) -> reshape(a)"),
        (lambda x: x.reshape(6).reshape(2, 3), "reshape(reshape(a)) -> a"),
        (lambda x: x.T.T, "transpose(transpose(a)) -> a"),
        (lambda x: x[None].transpose(1, 0, 2), "transpose(broadcast(a)) -> reshape(a)"),
        (lambda x: spread(spread(x)), "broadcast(broadcast(a)) -> broadcast(a)"),
        (lambda x: jnp.broadcast_to(x.reshape(2, 1, 3), (2, 5, 3)), "broadcast(reshape(a)) -> broadcast(a)"),
        (lambda x: spread(x).reshape(2, 2, 2, 3), "reshape(broadcast(a)) -> broadcast(a)"),
        (lambda x: spread(x).transpose(1, 0, 2), "transpose(broadcast(a)) -> broadcast(a)"),
        (lambda x: spread(lax.iota(F32, 3)).T, "transpose(broadcast(iota)) -> iota"),
        (lambda x: lax.rev(lax.rev(x, [1]), [1]), "reverse(reverse(a)) -> a"),
        (lambda x: lax.pad(x, 0.0, [(0, 0, 0), (-1, 0, 0)]), "pad(a, 0.0) -> slice(a)"),
        (lambda x: lax.concatenate([jnp.ones(2), jnp.ones(3)], 0), "concatenate(1.0, 1.0) -> 1.0"),
        (lambda x: reduce_rows(x.reshape(6, 1), -np.inf, lax.max), "reduce(reshape(a), -inf) -> reshape(a)"),
        (lambda x: spread(x).reshape(8, 3), "reshape(broadcast(a))"),
        (lambda x: spread(x).transpose(0, 2, 1), "transpose(broadcast(a))"),
        (lambda x: spread(x.reshape(3, 2)), "broadcast(reshape(a))"),
        (lambda x: lax.iota(F32, 6).reshape(2, 3), "reshape(iota)"),
        (lambda x: lax.rev(lax.rev(x, [0]), [1]), "reverse(reverse(a))"),
        (lambda x: lax.reduce(x.reshape(6, 1), 5.0, lax.max, [1]), "reduce(reshape(a), 5.0)"),
    ],
)
def test_shapes(fn, expected):
    assert rewritten(simplify_algebra, fn, floats(2, 3)) == expected


def test_a_sum_of_one_element_keeps_the_sign_of_zero_as_jit_does():
    x = np.array([[-0.0], [1.0]], np.float32)
    assert np.signbit(jnp.sum(x, 1)[0])
    change = rewritten(simplify_algebra, lambda x: reduce_rows(x, 0.0, lax.add), x, close=True)
    assert change == "reduce(a, 0.0) -> reshape(a)"


def test_an_op_with_a_hint_is_neither_replaced_nor_looked_through():
    def fn(x):
        with set_xla_metadata(group="a"):
            y = -(x * 1.0)
        return -y

    assert rewritten(simplify_algebra, fn, floats(4)) == "negate(negate(multiply(a, 1.0)))"
