"""cuDNN's fused attention, which is split by batch and by heads.

JAX's own sharding rule for it names only the query, so the rule is written out here.
"""

from __future__ import annotations

import functools
from typing import Any

from autoshard.kernels.base import Equation
from autoshard.ops import Rule
from autoshard.ops.kernel import Split
from autoshard.ops.rules import Factors

PRIMITIVES = tuple(f"dot_product_attention_{kind}_wrapper" for kind in ("fwd", "bwd", "fp8_fwd", "fp8_bwd"))

#: A query's heads are those of the keys, times a group that shares each.
_BATCH, _HEADS, _GROUP = range(3)
_HEADS_FIRST = 1  # cuDNN's layout BNTH, as against BTNH
_BIAS, _OFFSETS, _PAGES, _STATISTICS = 3, 6, 8, 10  # places among the operands


class Attention(Equation):
    name = "cuDNN attention"

    @property
    def _is_gradient(self) -> bool:
        return "bwd" in self.primitive.name

    def _sizes(self, operand: int) -> tuple[int, ...]:
        """Batch, heads, length and width."""
        batch, first, second, width = self.operands[operand].shape
        return (batch, first, second, width) if self.params["layout"] == _HEADS_FIRST else (batch, second, first, width)

    @functools.cached_property
    def rule(self) -> Rule:  # type: ignore[override]
        if obstacle := self._obstacle():
            self.obstacle = obstacle
            ins, outs = (tuple(((),) * len(x.shape) for x in side) for side in (self.operands, self.results))
            return Rule((), ins, outs)
        (batch, heads, *_), key_heads = self._sizes(0), self._sizes(1)[1]
        # Packed sequences and pages are numbered across the whole batch.
        rows = () if self.operands[_OFFSETS].size or self.operands[_PAGES].size else (_BATCH,)

        def by_heads(*factors: int) -> Factors:
            return (rows, factors, (), ()) if self.params["layout"] == _HEADS_FIRST else (rows, (), factors, ())

        def per_sequence(x: Any) -> Factors:
            return (rows if x.size else (), *[()] * (len(x.shape) - 1))

        query, key, statistics = by_heads(_HEADS, _GROUP), by_heads(_HEADS), (rows, (_HEADS, _GROUP), ())
        shape = self.operands[_BIAS].shape
        bias: Factors = ((),)
        if len(shape) == 4:
            bias = (rows if shape[0] == batch else (), (_HEADS, _GROUP) if shape[1] == heads else (), (), ())
        operands = (query, key, key, bias, *map(per_sequence, self.operands[_BIAS + 1 : _STATISTICS]))
        sizes = (batch if rows else 1, key_heads, heads // key_heads)
        if self._is_gradient:
            gradients = (query, key, key, bias)[: len(self.results)]
            rule = Rule(sizes, (*operands, statistics, query, query), gradients, frozenset(range(len(sizes))))
        else:
            rule = Rule(sizes, operands, (query, statistics)[: len(self.results)])
        is_broadcast = len(shape) != 4 or (shape[0] in (1, batch), shape[1] in (1, heads)) == (True, True)
        return rule if is_broadcast else rule.keeping_whole(range(len(sizes)))

    def _obstacle(self) -> str | None:
        if "fp8" in self.primitive.name:
            return "its scales are maxima over the whole batch"
        if self.params["dropout_rate"]:
            return "its dropout would draw other numbers if it were split"
        if self.params.get("score_mod") is not None:
            return "its score_mod may depend on the number of a head or a sequence"
        return None

    def flops(self, split: Split | None) -> float:
        """The forward call has two products. The backward call repeats the first, and has two gradients of each."""
        (batch, heads, queries, width), (_, _, keys, value_width) = self._sizes(0), self._sizes(2)
        if len(self.operands) > _PAGES and len(table := self.operands[_PAGES].shape) == 4:
            keys *= table[2]
        seen = keys / 2 if "CAUSAL" in self._mask() else keys
        seen = min(seen, self.params.get("sliding_window_length") or seen)
        widths = 3 * width + 2 * value_width if self._is_gradient else width + value_width
        return 2.0 * batch * heads * queries * seen * widths / (split.parts if split else 1)

    def _mask(self) -> str:
        return "CAUSAL" if self.params.get("use_causal_mask") else str(self.params.get("mask_type"))
