"""What derivatives make of a splittable function: a forward call that keeps residuals, and those that read them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal
from jax.interpreters import partial_eval

from autoshard.kernels.base import struct
from autoshard.kernels.functions import Function, cut
from autoshard.ops import Rule
from autoshard.ops.rules import Factors, factors_in


class _Kept(NamedTuple):
    """A residual that the backward call is handed: its place among the residuals, and its type and factors."""

    place: int
    type: Any
    factors: Factors


class Forward(Function):
    """The function, with what its derivative by the ``perturbed`` operands keeps as further results.

    Nothing says how a device's residual relates to the whole one. So each is only stored, as a block of an array with
    a dimension for each factor that it grows with, and means something only to a backward call that is split alike.
    One that cannot be stored so is computed again by the backward call.
    """

    def __init__(self, function: Function, perturbed: Sequence[int], device_count: int) -> None:
        self.function, self.perturbed = function, perturbed
        self.name, self.operands, self.obstacle = function.name, function.operands, function.obstacle
        self.inexact = [i for i, x in enumerate(function.results) if jnp.issubdtype(x.dtype, jnp.inexact)]
        rule = function.rule
        for narrow in (i for i in perturbed if self.operands[i].dtype.itemsize < 2):  # its gradient cannot be partial
            rule = rule.keeping_whole(set(range(len(rule.sizes))) - factors_in([rule.operands[narrow]]))
        self.rule, self.count = rule, 0
        #: The residuals that are results anyway, with their numbers among those, and the others that are stored.
        self.reused: dict[int, int] = {}
        self.stored: list[_Kept] = []
        if device_count:
            self._choose_residuals(device_count)
        self.results = [*function.results, *(kept.type for kept in self.stored)]
        self.rule = rule._replace(results=rule.results + tuple(kept.factors for kept in self.stored))

    def vjp(self, arrays: Sequence[Any]) -> tuple[list[Any], Any]:
        def by_perturbed(*values: Any) -> tuple[list[Any], Sequence[Any]]:
            given = dict(zip(self.perturbed, values))
            results = self.function(*[given.get(i, x) for i, x in enumerate(arrays)])
            return [results[i] for i in self.inexact], results

        inexact, pull, results = jax.vjp(by_perturbed, *[arrays[i] for i in self.perturbed], has_aux=True)
        return [dict(zip(self.inexact, inexact)).get(i, x) for i, x in enumerate(results)], pull

    def _traced(self, types: Sequence[Any]) -> Any:
        return jax.make_jaxpr(lambda *arrays: jax.tree.leaves(self.vjp(arrays)))(*types).jaxpr

    def _choose_residuals(self, device_count: int) -> None:
        rule, first, jaxpr = self.rule, len(self.function.results), self._traced(self.operands)
        results, residuals = jaxpr.outvars[:first], jaxpr.outvars[first:]
        counts = {
            factor: count for factor, size in enumerate(rule.sizes) if (count := math.gcd(size, device_count)) > 1
        }
        probes = {f: self._traced(cut(self.operands, rule.operands, f, n)).outvars[first:] for f, n in counts.items()}
        if any(len(probe) != len(residuals) for probe in probes.values()):
            return
        self.count, depends = (
            len(residuals),
            {var: factors_in([dims]) for var, dims in zip(jaxpr.invars, rule.operands)},
        )
        for eqn in jaxpr.eqns:
            read = [depends.get(atom, set()) for atom in eqn.invars if not isinstance(atom, Literal)]
            depends.update(dict.fromkeys(eqn.outvars, set().union(*read)))
        for place, var in enumerate(residuals):
            if isinstance(var, Literal) or var in jaxpr.invars or not depends.get(var):
                continue
            if var in results:
                if factors_in([rule.results[results.index(var)]]) >= counts.keys():
                    self.reused[place] = results.index(var)
            elif kept := _stored(
                place, var.aval, {f: probe[place].aval for f, probe in probes.items()}, counts, depends[var]
            ):
                self.stored.append(kept)

    def fits(self, residuals: Sequence[Any], place: int, holder: Any) -> bool:
        """Both calls ask this of the same shapes, so they agree on what the holder holds."""
        if len(residuals) != self.count:
            return False
        residual = jax.typeof(residuals[place])
        return (residual.size, residual.dtype) == (math.prod(holder.shape), holder.dtype)

    def on_shards(self, arrays: Sequence[Any], holders: Sequence[Any]) -> list[Any]:
        results, pull = self.vjp(arrays)
        residuals = jax.tree.leaves(pull)
        return results + [
            residuals[kept.place].reshape(x.shape)
            if self.fits(residuals, kept.place, x)
            else jnp.zeros(x.shape, x.dtype)
            for kept, x in zip(self.stored, holders)
        ]

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        return self.on_shards(arrays, self.results[len(self.function.results) :])

    def flops(self, counts: Sequence[int]) -> float | None:
        return self.function.flops(counts)


def _stored(place: int, whole: Any, probes: dict[int, Any], counts: dict[int, int], depends: set[int]) -> _Kept | None:
    """``probes`` holds the residual's type where one factor is cut into ``counts`` parts."""
    factors: list[list[int]] = [[] for _ in whole.shape]
    for factor, probe in probes.items():
        shrunk = [dim for dim, (a, b) in enumerate(zip(whole.shape, probe.shape)) if a != b]
        if probe.ndim == whole.ndim and len(shrunk) == 1 and probe.size * counts[factor] == whole.size:
            factors[shrunk[0]].append(factor)
        elif probe.shape != whole.shape or factor in depends:
            return None
    shape: list[int] = []
    dims: list[tuple[int, ...]] = []
    for size, own in zip(whole.shape, factors):
        sides = [counts[factor] for factor in own[:-1]]
        if size % math.prod(counts[factor] for factor in own):
            return None
        shape += [*sides, size // math.prod(sides)]
        dims += [(factor,) for factor in own] or [()]
    is_plain = not jnp.issubdtype(whole.dtype, jax.dtypes.extended) and whole.dtype != jax.dtypes.float0
    return _Kept(place, struct(whole, shape), tuple(dims)) if is_plain else None


class _Derivative(Function):
    """Its operands are the function's own, then what the forward call kept, and then tangents or cotangents."""

    def __init__(
        self, forward: Forward, given: Sequence[tuple[Any, Factors]], made: Sequence[tuple[Any, Factors]]
    ) -> None:
        self.forward, self.name, self.obstacle = forward, forward.name, forward.obstacle
        rule, first = forward.rule, len(forward.function.results)
        #: The forward call's results that are handed on.
        self.kept = [*forward.reused.values(), *range(first, len(forward.results))]
        self.operands = [*forward.operands, *(forward.results[i] for i in self.kept), *(x for x, _ in given)]
        self.results = [x for x, _ in made]
        operands = (*rule.operands, *(rule.results[i] for i in self.kept), *(dims for _, dims in given))
        self.rule = Rule(rule.sizes, operands, tuple(dims for _, dims in made), frozenset(range(len(rule.sizes))))

    def parts(self, arrays: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        first, second = len(self.forward.operands), len(self.forward.operands) + len(self.kept)
        return arrays[:first], arrays[first:second], arrays[second:]

    def flops(self, counts: Sequence[int]) -> float | None:
        """Each product has a derivative by each of its two operands."""
        forward = self.forward.flops(counts)
        return forward and 2 * forward


def _ends(forward: Forward) -> tuple[list[tuple[Any, Factors]], list[tuple[Any, Factors]]]:
    return (
        [(forward.operands[i], forward.rule.operands[i]) for i in forward.perturbed],
        [(forward.results[i], forward.rule.results[i]) for i in forward.inexact],
    )


class Tangent(_Derivative):
    """Forward mode. In reverse mode it is transposed into a ``Backward`` before it is ever traced."""

    def __init__(self, forward: Forward) -> None:
        super().__init__(forward, *_ends(forward))

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        forward, (primals, _, tangents) = self.forward, self.parts(arrays)

        def by_perturbed(*values: Any) -> list[Any]:
            given = dict(zip(forward.perturbed, values))
            results = forward.function(*[given.get(i, x) for i, x in enumerate(primals)])
            return [results[i] for i in forward.inexact]

        return jax.jvp(by_perturbed, tuple(primals[i] for i in forward.perturbed), tuple(tangents))[1]

    @functools.cached_property
    def transposed(self) -> Backward:
        return Backward(self.forward)


class Backward(_Derivative):
    def __init__(self, forward: Forward) -> None:
        super().__init__(forward, *reversed(_ends(forward)))

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        """Computes every residual again, which is right however the forward call was split or transformed."""
        return self._pull(arrays, trusts=False)

    def after_forward(self, *arrays: Any) -> Sequence[Any]:
        traced = jax.make_jaxpr(lambda *xs: self._pull(xs, trusts=True))(*arrays)
        pruned, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(self.results), instantiate=True)
        return jax.core.eval_jaxpr(pruned, traced.consts, *arrays)

    def _pull(self, arrays: Sequence[Any], trusts: bool) -> Sequence[Any]:
        forward, (primals, kept, cotangents) = self.forward, self.parts(arrays)
        results, pull = forward.vjp(primals)
        residuals, tree = jax.tree.flatten(pull)
        for place, holder in zip([*forward.reused, *(each.place for each in forward.stored)], kept) if trusts else ():
            is_same = place not in forward.reused or residuals[place] is results[forward.reused[place]]
            if forward.fits(residuals, place, holder) and is_same:
                residuals[place] = holder.reshape(residuals[place].shape)
        return list(tree.unflatten(residuals)(list(cotangents)))
