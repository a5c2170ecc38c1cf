"""Seeded random programs whose tensors are worth splitting.

They compute on small whole numbers, so that no order of summation rounds, and results can be compared exactly.
"""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

import autoshard

SIZES = (1, 2, 3, 4, 5, 6, 8, 8, 12, 12, 24, 24)


def random_step(seed, mesh, writer, dtype, length):
    """Returns ``(fn, args)``. ``fn`` has constraints and shard_maps on ``mesh``, unless given ``annotated=False``."""
    args = []

    def fn(*given, annotated=True):
        inputs = iter(given)

        def argument(value):
            if not given:
                args.append(value)
            return next(inputs, value)

        own = writer(seed, mesh, annotated, argument, given[0].dtype if given else dtype)
        return own.run(own.fresh(own.rng.choices(SIZES[3:], k=own.rng.randint(2, 3))), length)

    jax.eval_shape(lambda: fn(annotated=False))  # finds out which arguments the program takes
    return fn, args


def _small(x):
    return jnp.where(jnp.isinf(x), x, lax.rem(x, jnp.full_like(x, 5)))


class Writer:
    """Each method named ``op_...`` makes a new tensor from ``x``, which has at least one dimension.

    A subclass lists those that it uses in ``OPS``.
    """

    OPS = ""

    def __init__(self, seed, mesh, annotated, argument, dtype, depth=0):
        self.rng, self.mesh, self.argument, self.depth = random.Random(seed), mesh, argument, depth
        self.annotated, self.dtype, self.pool = annotated, dtype, []

    def run(self, x, length):
        names = [f"op_{name}" for name in self.OPS.split()] or [name for name in dir(self) if name.startswith("op_")]
        moves = [getattr(self, name) for name in names]
        for _ in range(length):
            self.pool.append(x)
            y = self.rng.choice(moves)(x).astype(self.dtype)
            x = y if y.ndim and 0 < y.size <= 20_000 and y.ndim <= 4 else x
        return [y for y in self.pool[1:] if self.rng.random() < 0.3] + [x]

    def numbers(self, shape, generator):
        return generator.integers(-2, 3, shape).astype(self.dtype)

    def fresh(self, shape):
        return jnp.asarray(self.argument(self.numbers(shape, np.random.default_rng(self.rng.getrandbits(32)))))

    def indices(self, shape, low, high):
        return jnp.asarray(
            self.argument(np.random.default_rng(self.rng.getrandbits(32)).integers(low, high, shape, "i4"))
        )

    def like(self, x):
        same = [y for y in self.pool if y.shape == x.shape]
        return self.rng.choice(same) if same and self.rng.random() < 0.6 else self.fresh(x.shape)

    def dim(self, x):
        return self.rng.randrange(x.ndim)

    def with_pullback(self, fn, *args):
        """Half of the time, a gradient stands in for the result."""
        y, pull = jax.vjp(fn, *args)
        return y if self.rng.random() < 0.5 or not y.size else self.rng.choice(pull(_small(y)))

    def block(self, x):
        """A function that keeps the shape of ``x``, for the body of a loop or a branch."""
        seed, other, argument = self.rng.getrandbits(32), self.like(x), lambda value: value

        def body(y):
            results = type(self)(seed, self.mesh, self.annotated, argument, self.dtype, self.depth + 1).run(
                y + other, 2
            )
            return next(_small(z) for z in [*reversed(results), y + results[-1].sum() % 3] if z.shape == y.shape)

        return body

    def op_elementwise(self, x):
        return self.rng.choice([lax.add, lax.sub, lax.max, lambda a, b: jnp.where(b > 0, a, -b)])(x, self.like(x))

    def op_broadcast(self, x):
        return x * 2 + self.fresh([n if self.rng.random() < 0.5 else 1 for n in x.shape])

    def op_iota(self, x):
        return x + lax.broadcasted_iota(x.dtype, x.shape, self.dim(x))

    def op_dot(self, x):
        summed = self.rng.sample(range(x.ndim), self.rng.randint(1, min(2, x.ndim)))
        batch = [d for d in range(x.ndim) if d not in summed and self.rng.random() < 0.3]
        shape = [x.shape[d] for d in batch + summed] + [self.rng.choice(SIZES)]
        dims = ((summed, range(len(batch), len(shape) - 1)), (batch, range(len(batch))))
        terms = [lax.dot_general(_small(x), self.fresh(shape), dims) for _ in range(self.rng.randint(1, 2))]
        return terms[0] if len(terms) == 1 else terms[0] - terms[1]

    def op_convolution(self, x):
        if x.ndim != 3:
            return x
        groups = self.rng.choice([n for n in (1, 1, 2, 3, x.shape[1]) if x.shape[1] % n == 0])
        width, stride, holes, gaps = (self.rng.choice(options) for options in ((1, 2, 3, 4), *[(1, 1, 2, 3)] * 3))
        kernel = self.fresh((groups * self.rng.randint(1, 2), x.shape[1] // groups, width))
        low = self.rng.randint(-1, 3)
        high = (width - 1) * gaps + holes - stride - low + self.rng.choice([0, 0, 0, 1])
        if (x.shape[2] - 1) * holes + low + high < (width - 1) * gaps or min(low, high) <= -x.shape[2]:
            return x

        def convolve(x, kernel):
            return lax.conv_general_dilated(x, kernel, [stride], [(low, high)], [holes], [gaps], None, groups)

        return self.with_pullback(convolve, _small(x), kernel)

    def op_pool(self, x):
        widths = [self.rng.randint(1, min(n, 3)) for n in x.shape]
        strides = [self.rng.choice([1, 2, width]) for width in widths]
        start, combine = self.rng.choice([(0.0, lax.add), (-np.inf, lax.max)])
        padding = self.rng.choice(["SAME", "VALID"])
        return self.with_pullback(
            lambda x: lax.reduce_window(x, np.array(start, x.dtype), combine, widths, strides, padding), _small(x)
        )

    def op_reduce(self, x):
        how = self.rng.choice([jnp.sum, jnp.max, jnp.argmin, jnp.any, jnp.cumsum])
        return how(_small(x), self.dim(x)).astype(x.dtype)

    def op_reduce_from(self, x):
        """From an initial value that is no identity. XLA itself drops that where there is only one element."""
        dims = [d for d in range(x.ndim) if x.shape[d] > 1 and self.rng.random() < 0.6]
        how, start = self.rng.choice([lax.min, lax.max, lax.add]), np.array(self.rng.choice([-1, 1]), x.dtype)
        x = _small(x) if self.annotated else lax.optimization_barrier(_small(x))
        return lax.reduce(x, start, how, dims)[None] if dims and (how is not lax.add or x.size < 32) else x

    def op_first_of_equals(self, x):
        def pick(a, b):
            return tuple(lax.select(a[0] >= b[0], *pair) for pair in zip(a, b))

        dims = sorted(self.rng.sample(range(x.ndim), self.rng.randint(1, x.ndim)))
        places, starts = np.arange(x.size, dtype="i4").reshape(x.shape), (np.array(-np.inf, x.dtype), np.int32(0))
        return lax.reduce((jnp.nan_to_num(_small(x)), places), starts, pick, dims)[1][None]

    def op_empty(self, x):
        dim = self.dim(x)
        nothing = self.fresh([0 if d == dim else n for d, n in enumerate(x.shape)])
        product = jnp.tensordot(nothing, self.fresh((0, x.shape[dim])), (dim, 0))
        self.pool.append(nothing)
        return jnp.concatenate([nothing, x], dim) + jnp.moveaxis(product, -1, dim) + nothing.sum(dim, keepdims=True)

    def op_reshape(self, x):
        first = self.rng.choice([n for n in range(1, 50) if x.size % n == 0])
        second = self.rng.choice([n for n in SIZES if x.size // first % n == 0])
        return x.reshape(self.rng.choice([(first, -1), (first, second, -1), (-1, second, first)]))

    def op_transpose(self, x):
        return x.transpose(self.rng.sample(range(x.ndim), x.ndim))

    def op_shift(self, x):
        dim = self.dim(x)
        return self.rng.choice([jnp.flip(x, dim), jnp.roll(x, 1, dim), jnp.concatenate([x, self.like(x)], dim)])

    def op_slice(self, x):
        return x[
            tuple(slice(self.rng.choice([0, 0, n // 3, 1 % n]), None, self.rng.choice([1, 1, 2])) for n in x.shape)
        ]

    def op_pad(self, x):
        choices = [(0, 0, 0), (0, 0, 0), (0, 1, 1), (1, 1, 2), (2, 0, 0), (1, -1, 0)]
        return lax.pad(x, np.array(self.rng.choice([0, 1]), x.dtype), [self.rng.choice(choices) for _ in x.shape])

    def op_dynamic_slice(self, x):
        starts = [self.indices((), -2, n + 2) for n in x.shape]
        part = lax.dynamic_slice(x, starts, [self.rng.choice([n, n, math.ceil(n / 2)]) for n in x.shape])
        part = part if self.annotated else lax.optimization_barrier(part)  # jax 0.10 merges two slices wrongly
        return self.rng.choice([part, lax.dynamic_update_slice(self.like(x), part, starts[::-1])])

    def index(self, x):
        shape = self.rng.choices(SIZES[:-2], k=self.rng.randint(1, 2))
        dims = self.rng.sample(range(x.ndim), self.rng.randint(1, min(2, x.ndim)))
        return tuple(self.indices(shape, -n, n + 2) if d in dims else slice(None) for d, n in enumerate(x.shape))

    def op_gather(self, x):
        where, mode = self.index(x), self.rng.choice([{"mode": "clip"}, {"mode": "fill", "fill_value": 1}])
        return self.with_pullback(lambda x: x.at[where].get(**mode), x)

    def op_take_along(self, x):
        dim = self.dim(x)
        where = self.indices(x.shape, 0, x.shape[dim])
        return self.with_pullback(lambda x: jnp.take_along_axis(x, where, dim), x)

    def op_scatter(self, x):
        where = self.index(x)
        update = getattr(x.at[where], self.rng.choice(["add", "subtract", "min"]))
        return update(self.fresh(x[where].shape), mode=self.rng.choice(["clip", "drop"]))

    def op_sort(self, x):
        count = self.rng.randint(1, min(3, x.shape[-1]))
        x = x + 1 - 0.5  # a sum may lose the sign of a zero, and top_k tells the two apart
        return 2 * self.rng.choice([jnp.sort(x, self.dim(x)), jnp.argsort(x, self.dim(x)), *lax.top_k(x, count)]) + 0.0

    def op_constraint(self, x):
        dims = [[] for _ in x.shape]
        for name in self.rng.sample(self.mesh.axis_names, self.rng.randint(0, len(self.mesh.axis_names))):
            self.rng.choice(dims).append(name)
        spec = [tuple(names) or self.rng.choice([None, jax.P.UNCONSTRAINED]) for names in dims]
        return lax.with_sharding_constraint(x, jax.NamedSharding(self.mesh, jax.P(*spec))) if self.annotated else x

    def op_shard_map(self, x):
        name = self.rng.choice(self.mesh.axis_names)
        if x.shape[0] % self.mesh.shape[name]:
            return x

        def on_shard(y):
            return y * lax.axis_index(name) + lax.psum(y, name)

        if not self.annotated:
            shards = _small(x).reshape(self.mesh.shape[name], -1)
            return jax.vmap(on_shard, axis_name=name)(shards).reshape(x.shape)
        return jax.shard_map(on_shard, mesh=self.mesh, in_specs=jax.P(name), out_specs=jax.P(name))(_small(x))

    def op_splittable(self, x):
        weights = self.fresh((x.shape[-1], self.rng.choice(SIZES)))
        kernel = autoshard.splittable(lambda x, w: (x * x) @ jnp.abs(w + 3), "... i, i j -> ... j")
        return self.with_pullback(kernel, _small(x), weights)

    def op_pallas(self, x):
        block = [self.rng.choice([n for n in range(1, size + 1) if size % n == 0]) for size in x.shape]
        grid, dim = [size // n for size, n in zip(x.shape, block)], self.dim(x)
        own = pl.BlockSpec(block, lambda *ids: ids)
        other = pl.BlockSpec(block, lambda *ids: tuple(grid[d] - 1 - i if d == dim else i for d, i in enumerate(ids)))

        def kernel(x, y, out):
            out[...] = x[...] - y[...] + pl.program_id(x.ndim - 1)

        specs = {"in_specs": [own, self.rng.choice([own, other])], "out_specs": own}
        call = pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=tuple(grid), interpret=True, **specs)
        return call(x, self.like(x))

    def op_composite(self, x):
        dim = self.dim(x)
        return lax.composite(lambda x, y: x * y + x.max(dim, keepdims=True), "fuzz.op")(_small(x), _small(self.like(x)))

    def op_branch(self, x):
        if self.depth > 1:
            return x
        return lax.switch(self.indices((), 0, 2), [self.block(x), jax.checkpoint(self.block(x))], x)

    def op_loop(self, x):
        if self.depth > 1:
            return x
        body = self.block(x)
        return lax.fori_loop(0, self.rng.choice([3, self.indices((), 0, 4)]), lambda _, y: body(y), x)

    def op_accumulate(self, x):
        weights = self.fresh((3, x.shape[-1], self.rng.choice(SIZES)))
        start = self.fresh((*x.shape[:-1], weights.shape[-1]))
        return lax.scan(lambda total, w: (total + _small(x) @ w, None), start, weights)[0]


class OddNumberWriter(Writer):
    """A few of the inputs are NaN, infinite or -0.0."""

    OPS = "elementwise broadcast dot dot pool reduce reduce reduce_from first_of_equals gather scatter accumulate shift"

    def numbers(self, shape, generator):
        odd = generator.choice([np.nan, np.inf, np.inf, -np.inf, -0.0], shape)
        is_odd = generator.random(shape) < 3 / max(math.prod(shape), 12)
        return np.where(is_odd, odd, super().numbers(shape, generator)).astype(self.dtype)

    def op_pool(self, x):
        return super().op_pool(_fit_for_a_maximum(x))

    def op_reduce(self, x):
        return super().op_reduce(_fit_for_a_maximum(x))

    def op_reduce_from(self, x):
        return super().op_reduce_from(_fit_for_a_maximum(x))


def _fit_for_a_maximum(x):
    """On one device too, jax 0.10 loses the NaNs in the maximum of a large array."""
    return jnp.where(jnp.isnan(x), 0, x) if jax.__version_info__ < (0, 11) and x.size > 2000 else x
