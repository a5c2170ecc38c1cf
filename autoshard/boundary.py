"""What is asked of a program's arguments and results: the user's pins, and results that replace arguments."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from autoshard.errors import AutoshardError
from autoshard.ir import Module, Value
from autoshard.layout import Pin
from autoshard.mesh import DeviceMesh
from autoshard.program import Leaf, Program
from autoshard.search.space import Boundary

Pins = tuple[Pin | None, ...]


def _is_entry(x: Any) -> bool:
    return x is None or isinstance(x, PartitionSpec)


def check_pins(option: str, pins: Any, mesh: DeviceMesh) -> None:
    """What can be checked before any shape is known."""
    for path, pin in jax.tree.leaves_with_path(pins, is_leaf=_is_entry):
        _axes_of(pin, option + jax.tree_util.keystr(path), mesh)


def read_pins(program: Program, entries: tuple[Sequence[Any], Sequence[Any]], mesh: DeviceMesh) -> tuple[Pins, Pins]:
    """``entries`` is what ``spread_pins`` returns."""

    def read(option: str, given: Sequence[Any], leaves: Sequence[Leaf]) -> Pins:
        pairs = zip(given, leaves)
        return tuple(None if x is None else _pin(x, leaf, f"{option} for {leaf.path}", mesh) for x, leaf in pairs)

    return read("in_shardings", entries[0], program.arguments), read("out_shardings", entries[1], program.results)


def spread_pins(
    program: Program, static: set[int], in_shardings: Any, out_shardings: Any
) -> tuple[list[Any], list[Any]]:
    """The user's entry, or None, for each argument leaf and each result leaf. Pins do not reach keyword arguments."""
    args, _ = jax.tree.unflatten(program.trees.arguments, range(len(program.arguments)))
    if isinstance(in_shardings, (tuple, list)) and not _is_entry(in_shardings):
        entries = list(in_shardings)
        if len(entries) == len(args) - len(static):  # jax.jit's way: no entry for a static argument
            for position in sorted(static):
                entries.insert(position, None)
        if len(entries) != len(args):
            raise AutoshardError(
                f"in_shardings has {len(in_shardings)} entries, but the call has {len(args) - len(static)} positional "
                "arguments that are not static. Give one entry for each, with None where the choice is open."
            )
        in_shardings = tuple(entries)
    result = jax.tree.unflatten(program.trees.result, range(len(program.results)))
    return (
        _spread("in_shardings", in_shardings, args, len(program.arguments)),
        _spread("out_shardings", out_shardings, result, len(program.results)),
    )


def _spread(option: str, prefix: Any, tree: Any, count: int) -> list[Any]:
    entries, outline = jax.tree.flatten(prefix, is_leaf=_is_entry)
    try:
        subtrees = outline.flatten_up_to(tree)
    except ValueError as error:
        raise AutoshardError(f"{option} is not a tree prefix of what it pins: {error}") from None
    by_leaf = {index: entry for entry, subtree in zip(entries, subtrees) for index in jax.tree.leaves(subtree)}
    return [by_leaf.get(index) for index in range(count)]


def _axes_of(entry: Any, where: str, mesh: DeviceMesh) -> list[tuple[int, ...] | None]:
    """The mesh axes that a pin puts on each dimension, or None for an unconstrained one."""
    if entry is None:
        return []
    if not isinstance(entry, (PartitionSpec, NamedSharding)):
        raise AutoshardError(f"{where} is {entry!r}. Use a PartitionSpec, a NamedSharding, or None.")
    if isinstance(entry, NamedSharding) and entry.memory_kind == "pinned_host":
        raise AutoshardError(
            f"{where} asks for host memory, but arguments and results live on the devices. Drop memory_kind."
        )
    spec = entry.spec if isinstance(entry, NamedSharding) else entry
    if spec.unreduced or spec.reduced:
        raise AutoshardError(f"{where} is {spec}, but unreduced and reduced axes are not supported.")
    parts = [
        None if p is PartitionSpec.UNCONSTRAINED else () if p is None else p if isinstance(p, tuple) else (p,)
        for p in spec
    ]
    names = [name for part in parts for name in part or ()]
    sizes = dict(zip(mesh.axis_names, mesh.shape))
    for name in names:
        if name not in sizes:
            raise AutoshardError(f"{where} names the axis {name!r}. Use one of the mesh's axes, {mesh.axis_names}.")
        if names.count(name) > 1:
            raise AutoshardError(
                f"{where} is {spec}, which uses the axis {name!r} twice. An axis can split one dimension."
            )
        if isinstance(entry, NamedSharding) and entry.mesh.shape[name] != sizes[name]:
            raise AutoshardError(
                f"{where} is on a mesh of shape {dict(entry.mesh.shape)}, not {sizes}. Use mesh.jax_mesh."
            )
    return [None if part is None else tuple(map(mesh.axis_names.index, part)) for part in parts]


def _pin(entry: Any, leaf: Leaf, where: str, mesh: DeviceMesh) -> Pin:
    dims = _axes_of(entry, where, mesh)
    if len(dims) > len(leaf.shape):
        raise AutoshardError(
            f"{where} has {len(dims)} entries, but the shape is {leaf.shape}. Give at most one per dimension."
        )
    dims += [()] * (len(leaf.shape) - len(dims))
    for dim, (size, axes) in enumerate(zip(leaf.shape, dims)):
        if size % (count := math.prod(mesh.shape[axis] for axis in axes or ())):
            raise AutoshardError(
                f"{where} splits dimension {dim} of shape {leaf.shape} over {count} devices, which does not divide "
                f"{size}. Pad that dimension, pin another, or leave the choice open with None."
            )
    kept = tuple((axes or ()) if size else () for size, axes in zip(leaf.shape, dims))
    return Pin(kept, frozenset(dim for dim, axes in enumerate(dims) if axes is None))


def find_boundary(program: Program, module: Module, pins: tuple[Pins, Pins]) -> Boundary:
    """Pins decide first, then donation, then parts of the result that look like an argument."""
    tokens = len(program.host.ordered)
    ins, outs = list(pins[0]), list(pins[1])
    ties = _replacements(program)
    for result, argument in list(ties.items()):
        if outs[result] is not None and ins[argument] in (None, outs[result]):
            ins[argument] = outs[result]
        elif outs[result] is not None:
            del ties[result]
    donated = {argument: result for result, argument in reversed(ties.items()) if program.arguments[argument].donated}
    return Boundary(
        (None,) * tokens + tuple(map(_physical, ins, program.arguments, module.main.args[tokens:])),
        (None,) * tokens + tuple(map(_physical, outs, program.results, module.main.results[tokens:])),
        {result + tokens: argument + tokens for result, argument in ties.items()},
        {result + tokens: argument + tokens for argument, result in donated.items()},
    )


def _physical(pin: Pin | None, leaf: Leaf, value: Value) -> Pin | None:
    """A typed key has trailing dimensions that JAX hides, and never splits."""
    rank = len(leaf.shape)
    if rank == value.type.rank:
        return pin
    pin = pin or Pin(((),) * rank, frozenset(range(rank)))
    return Pin(pin.dims + ((),) * (value.type.rank - rank), pin.open)


def _replacements(program: Program) -> dict[int, int]:
    """Maps result leaves to the argument leaves that they will be passed back as."""
    args, kwargs = program.trees.arguments.children()
    wholes = [(tree, start) for tree, start in _children([*args.children(), *kwargs.children()], 0) if tree.num_leaves]
    donated = [(tree, start) for tree, start in wholes if program.arguments[start].donated]
    ties = _match_subtrees(program, donated, {})
    spare: dict[Any, collections.deque[int]] = collections.defaultdict(collections.deque)
    used = set(ties.values())
    for index, leaf in enumerate(program.arguments):
        if leaf.donated and index not in used:
            spare[leaf.shape, leaf.dtype].append(index)
    others = _match_subtrees(program, [whole for whole in wholes if not program.arguments[whole[1]].donated], ties)
    for taken in (others, {}):  # JAX pairs donated buffers by shape and dtype, in order
        for index, leaf in enumerate(program.results):
            if index not in ties and index not in taken and spare[leaf.shape, leaf.dtype]:
                ties[index] = spare[leaf.shape, leaf.dtype].popleft()
    return dict(sorted((others | ties).items()))


def _match_subtrees(program: Program, wholes: list[tuple[Any, int]], taken: dict[int, int]) -> dict[int, int]:
    """Equal arguments, such as two moments of an optimizer, are paired in order with as many equal results."""

    def look(tree: Any, leaves: Sequence[Leaf], start: int) -> Any:
        return tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves[start : start + tree.num_leaves])

    arguments: dict[Any, list[int]] = collections.defaultdict(list)
    results: dict[Any, list[int]] = collections.defaultdict(list)
    for tree, start in wholes:
        arguments[look(tree, program.arguments, start)].append(start)
    sizes = {tree.num_leaves for tree, _ in wholes}
    pending = [(program.trees.result, 0)]
    for tree, start in pending:
        if tree.num_leaves in sizes and (key := look(tree, program.results, start)) in arguments:
            results[key] += [] if start in taken else [start]
        else:
            pending += _children(tree.children(), start)
    ties: dict[int, int] = {}
    for key, starts in results.items():
        sources = arguments[key]
        if len(sources) in (1, len(starts)) or key[0].num_nodes > 1:
            is_shared = len(sources) == 1 and not program.arguments[sources[0]].donated
            for start, source in zip(sorted(starts), sources * len(starts) if is_shared else sources):
                ties.update((start + i, source + i) for i in range(key[0].num_leaves))
    return ties


def _children(trees: Sequence[Any], start: int) -> Iterator[tuple[Any, int]]:
    """Each tree, with the index of its first leaf."""
    for tree in trees:
        yield tree, start
        start += tree.num_leaves
