"""Tells weights from data by how a program uses its arguments, since their names may be anything.

An argument that meets computed activations in its first matmul is a weight. Where two arguments meet, as in the first
layer, the weight is the one that is more like the other weights.
"""

from __future__ import annotations

from typing import NamedTuple

from autoshard.ir import Block, Op, Value
from autoshard.ops import record_of
from autoshard.ops.record import Dims
from autoshard.search.space import Space

#: The origin of a value that depends on no argument, or is a single number.
_NEUTRAL = -1


class Use(NamedTuple):
    """A matmul or convolution whose operand ``side`` is ``argument``, perhaps cast, sliced or scaled."""

    op: Op
    side: int
    argument: int
    weight: Dims
    data: Dims


def find_weight_uses(space: Space) -> list[Use]:
    main = space.module.main
    origins = {value: index if value.type.size > 1 else _NEUTRAL for index, value in enumerate(main.args)}
    matmuls: list[Op] = []
    _follow(main, origins, [value.type.size for value in main.args], matmuls)
    weights = _find_weights(space, matmuls, origins)
    uses = []
    for op in matmuls:
        for side in (1, 0):
            if (argument := origins.get(op.operands[side], _NEUTRAL)) in weights:
                uses.append(Use(op, side, argument, _dims(op, side), _dims(op, 1 - side)))
                break
    return uses


def _follow(block: Block, origins: dict[Value, int], sizes: list[int], matmuls: list[Op]) -> None:
    """Finds the argument that each value is a form of. Activations have none."""
    for op in block.ops:
        if op.name in ("while", "optimization_barrier"):
            ends = op.operands
            if op.name == "while":
                body = op.regions[1]
                for start, carry, end in zip(op.operands, body.args, body.results):
                    if start in origins and (origins[start] != _NEUTRAL or carry is end or carry.type.size == 1):
                        origins[carry] = origins[start]
                _follow(body, origins, sizes, matmuls)
                ends = body.results
            origins.update((result, origins[end]) for result, end in zip(op.results, ends) if end in origins)
        elif op.name == "case":
            for branch in op.regions:
                _follow(branch, origins, sizes, matmuls)
        elif record_of(op).mixes:
            matmuls += [op] if record_of(op).is_matmul else []
        else:
            origin = _NEUTRAL
            for value in op.operands:
                found = origins.get(value)
                if found is None and value.shape:
                    break
                if found is not None and found != _NEUTRAL and (origin == _NEUTRAL or sizes[found] > sizes[origin]):
                    origin = found
            else:
                for result in op.results:
                    origins[result] = origin if result.shape else _NEUTRAL


def _find_weights(space: Space, matmuls: list[Op], origins: dict[Value, int]) -> set[int]:
    arguments, replaced = space.module.main.args, set(space.boundary.ties.values())
    seen, weights, pairs = {_NEUTRAL}, set(), []
    for op in matmuls:
        lhs, rhs = (origins.get(value, _NEUTRAL) for value in op.operands[:2])
        if seen.issuperset((lhs, rhs)):
            continue
        if len(_dims(op, 0).batch) < 2:  # attention over a cache has both a batch and heads
            if _NEUTRAL in (lhs, rhs):
                side = int(lhs == _NEUTRAL)
                weights.update([max(lhs, rhs)] if _dims(op, 1 - side).free or not _dims(op, side).batch else [])
            elif lhs != rhs:
                pairs.append((op, lhs, rhs))
        seen.update((lhs, rhs))
    # Training replaces the weights. Any other step that returns an argument's shape more likely replaces its input.
    is_training = not weights.isdisjoint(replaced) if weights else _has_backward_pass(matmuls, origins)
    widths = {length for index in weights for length in arguments[index].shape}

    def likeness(op: Op, side: int, index: int) -> tuple[int, ...]:
        shape = op.operands[side].shape
        is_kernel = record_of(op).weight_side == side
        return index in weights, is_kernel, (index in replaced) == is_training, -len(shape), widths >= set(shape), side

    for op, lhs, rhs in pairs:
        weights.add(lhs if likeness(op, 0, lhs) > likeness(op, 1, rhs) else rhs)
    return weights


def _has_backward_pass(matmuls: list[Op], origins: dict[Value, int]) -> bool:
    """A backward pass multiplies by the same arguments again, transposed."""
    ways = {(origins.get(op.operands[side], _NEUTRAL), _dims(op, side)) for op in matmuls for side in (0, 1)}
    arguments = [argument for argument, _ in ways if argument != _NEUTRAL]
    return len(set(arguments)) < len(arguments)


def _dims(op: Op, side: int) -> Dims:
    return record_of(op).dims(op, side)
