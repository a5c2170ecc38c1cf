"""The order in which XLA is likely to run a block's ops, which decides how long tensors live."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping

from autoshard.hardware import Target
from autoshard.ir import Block, Op

Order = Callable[[Block], list[Op]]


def order_for(target: Target) -> Order:
    """A compiler that searches for a lean order is expected to do as well as the program's own."""
    return depth_first if target.runs_depth_first else as_written


def as_written(block: Block) -> list[Op]:
    return block.ops


def depth_first(block: Block) -> list[Op]:
    """The CPU compiler's order: depth first from the results, starting with the most sharing and then the most bytes.

    Work that nothing waits for, such as a weight's gradient, is put off, and holds its operands until then. The longest
    chain comes first, because the compiler combines small all-reduces from all along it into one.
    """
    inputs: dict[Op, list[Op]] = {}
    depth: dict[Op, int] = {}
    for op in block.ops:
        reads = op.operands + [v for region in op.regions for v in region.captures()] if op.regions else op.operands
        sources = inputs[op] = list({v.op: None for v in reads if v.op is not None and v.op in inputs})
        depth[op] = 1 + max([depth[source] for source in sources]) if sources else 0
    users = collections.Counter([source for sources in inputs.values() for source in sources])
    roots = [v.op for v in block.results if v.op is not None and v.op in inputs]
    roots += [op for op in block.ops if op not in users]
    priority: dict[Op, tuple[int, float]] = {}
    so_far = 0.0
    for op in _post_order(roots, inputs):
        sharing, size = (max(users[op] - 1, 0), sum([v.type.nbytes for v in op.results])) if op.operands else (0, 0.0)
        so_far += size
        for source in inputs[op]:
            sharing, size = sharing + priority[source][0], size + priority[source][1]
        priority[op] = (min(sharing, len(block.ops)), min(size, so_far))
    longest = [max(roots, key=depth.__getitem__)] if roots else []
    for ops in (roots, *inputs.values()):
        ops.sort(key=priority.__getitem__, reverse=True)
    return _post_order(longest + roots, inputs)


def _post_order(roots: list[Op], inputs: Mapping[Op, list[Op]]) -> list[Op]:
    order, seen = [], set()
    path: list[Op] = []
    pending = [iter(roots)]
    while pending:
        for op in pending[-1]:
            if op not in seen:
                seen.add(op)
                path.append(op)
                pending.append(iter(inputs[op]))
                break
        else:
            pending.pop()
            order += [path.pop()] if path else []
    return order
