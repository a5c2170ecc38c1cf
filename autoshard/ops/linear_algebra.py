"""Factorisations, triangular solves and FFTs, which are split only along their batch dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from autoshard.hardware import Target
from autoshard.ir import Op, Type, attributes
from autoshard.ops.record import Record
from autoshard.ops.rules import Rule

_LIBRARIES = r"(lapack|blas|cusolver|cublas|cusparse|cu_lu|hipsolver|hipblas|hip_lu)_"
#: The leading terms of LAPACK's operation counts, for a matrix with a longer side m and a shorter side n. Those of the
#: iterative methods are typical ones, with vectors.
_COUNTS: dict[str, Callable[[int, int], float]] = {
    "potrf": lambda m, n: n**3 / 3,
    "getrf": lambda m, n: m * n**2 - n**3 / 3,
    "geqrf|geqp3|orgqr|ungqr|ormqr|unmqr": lambda m, n: 2 * m * n**2 - 2 * n**3 / 3,
    "sytrd|hetrd": lambda m, n: 4 * n**3 / 3,
    "gehrd": lambda m, n: 10 * n**3 / 3,
    "syev|heev": lambda m, n: 9 * n**3,
    "gesdd|gesvd": lambda m, n: 6 * m * n**2 + 20 * n**3,
    "geev|gees": lambda m, n: 25 * n**3,
}
_POTRF, _GETRF, _GEQRF, _SYEV = (
    _COUNTS[key] for key in ("potrf", "getrf", "geqrf|geqp3|orgqr|ungqr|ormqr|unmqr", "syev|heev")
)


class Batched(Record):
    """JAX gives its library calls a rule. They run at full precision, and a complex FLOP is four real ones."""

    asks_shardy = is_heavy = True

    def count(self, op: Op, operands: Sequence[Type], results: Sequence[Type]) -> float:
        return 0.0

    def flops(self, op: Op, operands: Sequence[Type], results: Sequence[Type], target: Target) -> float:
        type = operands[0]
        return (
            self.count(op, operands, results) * (4 if type.is_complex else 1) * target.slowdown(type.dtype, "HIGHEST")
        )


class Factorisation(Batched):
    def __init__(self, per_matrix: Callable[[int, int], float], asks_shardy: bool = True) -> None:
        super().__init__(asks_shardy=asks_shardy)
        self._per_matrix = per_matrix

    def whole_dims(self, op: Op) -> Iterable[int]:
        return (-2, -1) if op.operands[0].type.rank > 1 else ()

    def rule(self, op: Op) -> Rule | None:
        """For those that XLA expands itself, whose tensors all start with the matrices' batch dimensions."""
        if self.asks_shardy:
            return None
        batch = op.operands[0].shape[:-2]
        rule = Rule.by_dimension(op, batch)
        sides = (rule.operands, rule.results)
        operands, results = (tuple(dims[: len(batch)] + ((),) * (len(dims) - len(batch)) for dims in x) for x in sides)
        return rule._replace(operands=operands, results=results)

    def count(self, op: Op, operands: Sequence[Type], results: Sequence[Type]) -> float:
        sides = operands[0].shape[-2:] or (1,)
        return math.prod(operands[0].shape[:-2]) * self._per_matrix(max(sides), min(sides))


class TriangularSolve(Batched):
    def whole_dims(self, op: Op) -> Iterable[int]:
        return (-2, -1)

    def count(self, op: Op, operands: Sequence[Type], results: Sequence[Type]) -> float:
        return operands[0].shape[-1] * results[0].size


class Fft(Record):
    asks_shardy = is_heavy = True

    def whole_dims(self, op: Op) -> Iterable[int]:
        return range(-len(attributes.ints(op.attrs["fft_length"])), 0)

    def flops(self, op: Op, operands: Sequence[Type], results: Sequence[Type], target: Target) -> float:
        points = math.prod(attributes.ints(op.attrs["fft_length"]))
        numbers = min(operands[0].size, results[0].size)
        return 5.0 * numbers * math.log2(max(points, 1)) * target.slowdown(operands[0].dtype, "HIGHEST")


RECORDS = {
    "fft": Fft(),
    "cholesky": Factorisation(_POTRF),
    "triangular_solve": TriangularSolve(),
    "@LuDecomposition": Factorisation(_GETRF, asks_shardy=False),
    "@Qr|ProductOfElementaryHouseholderReflectors": Factorisation(_GEQRF, asks_shardy=False),
    "@Eigh": Factorisation(_SYEV, asks_shardy=False),
    **{f"@{_LIBRARIES}.?({names}).*": Factorisation(count) for names, count in _COUNTS.items()},
    f"@{_LIBRARIES}.?trsm.*": TriangularSolve(),
    f"@{_LIBRARIES}.*": Batched(),
}
