"""Programs that only move data, on arbitrary bits: NaNs with payloads, both zeros and subnormal numbers.

The same program on unsigned integers is the truth.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.fuzz.steps import SIZES, Writer


def bits_of(x):
    return np.asarray(x).view(f"u{x.dtype.itemsize}")


class MoveWriter(Writer):
    OPS = "reshape transpose shift slice dynamic_slice constraint take select lookups pad stack buffer switch"

    def numbers(self, shape, generator):
        width = 8 * self.dtype.itemsize
        unsigned, sign = f"u{self.dtype.itemsize}", 1 << width - 1
        odd = np.array([0, sign, 1, sign + 1, sign - 1, sign - 3, 2 * sign - 2], unsigned)
        anything = generator.integers(0, 2 * sign, shape, unsigned)
        return np.where(generator.random(shape) < 0.5, generator.choice(odd, shape), anything).view(self.dtype)

    def rows(self, x, *shape):
        return self.indices(shape, 0, len(x))

    def op_take(self, x):
        return x.at[self.index(x)].get(**self.rng.choice([{"mode": "clip"}, {"mode": "fill", "fill_value": 0}]))

    def op_select(self, x):
        return lax.select(self.indices(x.shape, 0, 2) > 0, x, self.like(x))

    def op_pad(self, x):
        edges = [self.rng.choice([(0, 0, 0), (0, 1, 1), (2, 0, 0)]) for _ in x.shape]
        return lax.pad(x, self.rng.choice([jnp.zeros((), x.dtype), self.fresh(())]), edges)

    def op_lookups(self, x):
        """Two of them meet, and so may share a reduction."""
        count = self.rng.choice(SIZES)
        a, b = (y.at[self.rows(x, count)].get(mode="clip") for y in (x, self.like(x)))
        return self.rng.choice(
            [jnp.concatenate([a, self.like(a), b]), lax.select(self.indices(a.shape, 0, 2) > 0, a, b)]
        )

    def op_stack(self, x):
        rows = self.rows(x, self.rng.randint(2, 4), self.rng.choice(SIZES))
        return lax.map(lambda at: x.at[at].get(mode="clip"), rows)

    def op_buffer(self, x):
        """A loop overwrites a part of it, in as many trips as it is told, or in none."""
        rows, buffer = self.rows(x, 3, 1), self.like(x)

        def write(i, buffer):
            return lax.dynamic_update_slice_in_dim(buffer, x.at[rows[i]].get(mode="clip"), i, 0)

        return lax.fori_loop(0, self.indices((), 0, 3), write, buffer)

    def op_switch(self, x):
        other, dim = self.like(x), self.dim(x)
        return lax.switch(self.indices((), 0, 2), [lambda: jnp.flip(x, dim), lambda: other])


def check_bits(got, fn, args, dtype):
    """Where XLA itself changes a NaN on one device, as it may in a narrow type, any NaN will do."""
    plain = jax.jit(lambda *args: fn(*args, annotated=False))
    truths = plain(*(bits_of(x) if x.dtype == dtype else x for x in args))
    for ours, truth, theirs in zip(got, truths, plain(*args), strict=True):
        is_excused = np.isnan(truth.view(dtype)) & np.isnan(ours) & (bits_of(theirs) != truth).any()
        np.testing.assert_array_equal(np.where(is_excused, truth, bits_of(ours)), truth)
