"""Converts between MLIR modules and this package's."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from jax.extend.mlir import ir
from jax.interpreters import mlir

from autoshard.errors import AutoshardError
from autoshard.ir import attributes
from autoshard.ir.nodes import Block, Module, Op, Type, Value

#: A dot with block scales or sparsity keeps its dialect's name, so that nothing takes it for a plain one.
EXTENDED_DOT = "stablehlo.dot_general"


def parse(text: str) -> Any:
    """An MLIR module, in a context of its own. Raises ``ir.MLIRError`` unless it is valid."""
    return ir.Module.parse(text, context=mlir.make_ir_context())


def read(module: Any) -> Module:
    """Copies an MLIR module, which is left as it was."""
    functions, meshes = {}, {}
    reader = _Reader()
    for view in module.body.operations:
        op = view.operation
        name = attributes.unquote(str(op.attributes["sym_name"])[1:-1])
        if op.name == "func.func":
            functions[name] = reader.block(op.regions[0].blocks[0], {})
        elif op.name == "sdy.mesh":
            meshes[name] = {key: text for key, text in reader.attrs(op).items() if key != "sym_name"}
    if "main" not in functions:
        raise AutoshardError("the module has no function named main")
    return Module(functions.pop("main"), functions, meshes)


class _Reader:
    def __init__(self) -> None:
        self.type = functools.cache(_read_type)
        self.text = functools.cache(str)

    def attrs(self, op: Any) -> dict[str, str]:
        if op.name == "stablehlo.constant" and "complex" in str(op.result.type):
            # Touching a complex attribute through the bindings raises, or aborts the process.
            text = op.get_asm(print_generic_op_form=True, use_local_scope=True, assume_verified=True)
            return {"value": text[text.index("dense<") : text.index("}> ")]}
        attrs = op.attributes
        return {named.name: self.text(named.attr) for named in [attrs[i] for i in range(len(attrs))]}

    def block(self, block: Any, values: dict[Any, Value]) -> Block:
        args = [Value(self.type(arg.type)) for arg in block.arguments]
        values.update(zip(block.arguments, args))
        ops = []
        for view in block.operations:
            source = view.operation
            results = list(source.results)
            op = Op(
                _read_name(source),
                [values[v] for v in source.operands],
                [self.type(v.type) for v in results],
                self.attrs(source),
                [self.block(region.blocks[0], values) for region in source.regions],
                (source.location,),
            )
            values.update(zip(results, op.results))
            ops.append(op)
        return Block(args, ops[:-1], ops[-1].operands)


def _read_name(op: Any) -> str:
    name = op.name
    return name if name == EXTENDED_DOT and len(op.operands) > 2 else name.removeprefix("stablehlo.")


def _read_type(type: Any) -> Type:
    if not isinstance(type, ir.RankedTensorType):
        return Type((), str(type))
    if not type.has_static_shape:
        raise AutoshardError(f"{type} has a dimension of unknown size; autoshard plans for static shapes")
    return Type(tuple(type.shape), str(type.element_type))


def write(module: Module, locate: Callable[[Op], str] | None = None) -> str:
    """The module in MLIR's generic syntax. ``locate`` gives the text of an op's location."""
    writer = _Writer(locate)
    lines = ["module {"]
    for name, attrs in module.meshes.items():
        lines.append(f'"sdy.mesh"() {_dictionary(attrs | {"sym_name": attributes.quote(name)})} : () -> ()')
    writer.functions += {"main": module.main, **module.functions}.items()
    for name, block in writer.functions:
        visibility = "public" if name == "main" else "private"
        header = f"@{attributes.quote(name)}({writer.declare(block.args)}) -> ({writer.types(block.results)})"
        lines.append(f"func.func {visibility} {header} {{")
        lines += writer.body(block, "func.return")
        lines.append("}")
    return "\n".join([*lines, "}"])


def pretty(module: Module) -> str:
    """The module as MLIR prints it for people."""
    return str(parse(write(module)))


def _dictionary(attrs: dict[str, str]) -> str:
    return "{" + ", ".join([f"{key} = {text}" for key, text in attrs.items()]) + "}"


class _Writer:
    def __init__(self, locate: Callable[[Op], str] | None) -> None:
        self.locate = locate
        #: Those to write, which the regions of composites join as they are met.
        self.functions: list[tuple[str, Block]] = []
        self.names: dict[Value, str] = {}
        self.numbers = itertools.count()
        self.type = functools.cache(Type.__str__)

    def define(self, value: Value) -> str:
        name = self.names[value] = f"%{next(self.numbers)}"
        return name

    def declare(self, args: list[Value]) -> str:
        return ", ".join([f"{self.define(v)}: {self.type(v.type)}" for v in args])

    def uses(self, values: list[Value]) -> str:
        return ", ".join([self.names[v] for v in values])

    def types(self, values: list[Value]) -> str:
        return ", ".join([self.type(v.type) for v in values])

    def body(self, block: Block, terminator: str) -> Iterator[str]:
        for op in block.ops:
            name = op.name if "." in op.name else f"stablehlo.{op.name}"
            attrs, regions = op.attrs, ""
            if op.name == "composite" and op.regions:
                self.functions.append((f"decomposition.{len(self.functions)}", op.regions[0]))
                attrs = attrs | {"decomposition": f"@{self.functions[-1][0]}"}
            elif op.regions:
                regions = f" ({', '.join([self.region(op, inner) for inner in op.regions])})"
            results = f"{', '.join([self.define(v) for v in op.results])} = " if op.results else ""
            yield (
                f'{results}"{name}"({self.uses(op.operands)}){regions} {_dictionary(attrs)}'
                f" : ({self.types(op.operands)}) -> ({self.types(op.results)}){self.locate(op) if self.locate else ''}"
            )
        yield f'"{terminator}"({self.uses(block.results)}) : ({self.types(block.results)}) -> ()'

    def region(self, op: Op, block: Block) -> str:
        header = f"^bb0({self.declare(block.args)}):"
        terminator = "sdy.return" if op.name.startswith("sdy.") else "stablehlo.return"
        return "\n".join(["{", header, *self.body(block, terminator), "}"])
