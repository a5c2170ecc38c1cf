"""Lowers what had to wait for the devices: each kernel on its shards, and callbacks in their platform's form."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun
from jax.extend.mlir import ir
from jax.interpreters import mlir

from autoshard import compat
from autoshard.errors import AutoshardError
from autoshard.ir import Module, attributes
from autoshard.ir.dtypes import dtype_named
from autoshard.kernels.base import shard_types
from autoshard.ops import kernel as kernel_op
from autoshard.ops.kernel import Call

_CALLBACK = re.compile(r"(xla_ffi_.*python_)[a-z]+(_callback)")
_INDEX = re.compile(r"index = (\d+)")


def number_kernels(module: Module) -> tuple[Module, list[Call]]:
    """A copy in which each kernel has a number for each way that it is split, and the call that each stands for."""
    if not any(map(kernel_op.call_of, module.main.walk())):
        return module, []
    main, numbers = module.main.clone({}), {}
    calls: list[Call] = []
    for op in main.walk():
        if (call := kernel_op.call_of(op)) is not None:
            if (key := (call.kernel, call.shard)) not in numbers:
                numbers[key] = len(calls)
                calls.append(call)
            op.attrs = op.attrs | {kernel_op.NUMBER: attributes.i64(numbers[key])}
    return dataclasses.replace(module, main=main), calls


def expand(ctx: Any, calls: Sequence[Call], host: compat.HostSide, runs: bool) -> None:
    """Within the lowering rule that has just merged one device's program into JAX's module.

    ``runs`` is false for devices that only compile.
    """
    context = ctx.module_context
    (platform,) = context.platforms
    for callback in host.callbacks if platform != "tpu" else ():
        context.add_host_callback(callback)
    found = _custom_calls(context.module) if calls or (host.callbacks and platform != "cpu") else []
    traced: dict[int, Any] = {}
    for op, target in found:
        with ir.InsertionPoint(op), op.location:
            if target == kernel_op.TARGET:
                number = op.attributes[kernel_op.NUMBER].value
                with _naming(calls[number].kernel.name, platform):
                    _replace(op, _kernel(ctx, op, calls[number], number, traced))
            elif _CALLBACK.fullmatch(target) and platform == "tpu":
                _replace(op, _tpu_callback(ctx, op, host.callbacks[_index_of(op)]))
            elif _CALLBACK.fullmatch(target) and platform != "cpu":
                op.attributes["call_target_name"] = ir.StringAttr.get(_CALLBACK.sub(r"\1gpu\2", target))
    if host.adopt is not None and len(context.host_callbacks) > len(host.callbacks):
        callbacks = [op for op, target in _custom_calls(context.module) if _CALLBACK.fullmatch(target)]
        for index, op in {_index_of(op): op for op in callbacks}.items():
            if index >= len(host.callbacks):
                context.host_callbacks[index] = host.adopt(context.host_callbacks[index], _types(op.results))
    if not runs and platform != "tpu":  # a compile-only GPU refuses to be handed Python functions
        context.host_callbacks.clear()


@contextlib.contextmanager
def _naming(kernel: str, platform: str) -> Iterator[None]:
    try:
        yield
    except jax.errors.UnexpectedTracerError as error:
        raise AutoshardError(
            f"{kernel}, or its derivative, reads a traced array that is not among its arguments. Pass it as one."
        ) from error
    except (ValueError, NotImplementedError) as error:
        remedy = ' To compile for a cluster that is not here, give DeviceMesh devices="absent".' * (platform == "cpu")
        raise AutoshardError(f"{kernel} cannot be lowered for {platform}: {str(error).rstrip('.')}.{remedy}") from error


def _custom_calls(module: Any) -> list[tuple[Any, str]]:
    found = []

    def visit(op: Any) -> Any:
        if op.name == "stablehlo.custom_call":
            found.append((op, op.attributes["call_target_name"].value))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _replace(op: Any, values: Sequence[Any]) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def _kernel(ctx: Any, op: Any, call: Call, number: int, traced: dict[int, Any]) -> Sequence[Any]:
    """Equal calls share a trace, and JAX then lowers their kernel once.

    The types in a kernel name the mesh that it was first traced under, if any, and would clash with our manual one.
    """
    device, keeps_mesh = jax.sharding.get_abstract_mesh().abstract_device, call.shard and call.kernel.communicates
    with contextlib.nullcontext() if keeps_mesh else compat.without_mesh(device):
        if number not in traced:
            operands, _ = shard_types(call.kernel, call.shard)
            traced[number] = jax.make_jaxpr(lambda *shards: list(call.kernel.run(call.shard, *shards)))(*operands)
        own = _context(ctx, traced[number].in_avals, traced[number].out_avals)
        return mlir.lower_fun(jaxpr_as_fun(traced[number]), multiple_results=True)(own, *op.operands)


def _tpu_callback(ctx: Any, op: Any, callback: Any) -> Sequence[Any]:
    """The CPU's form of an ordered callback takes and returns its token first."""
    tokens = int(len(op.operands) > 0 and not isinstance(op.operands[0].type, ir.RankedTensorType))
    operands = list(op.operands)[tokens:]
    own = _context(ctx, _types(operands), _types(list(op.results)[tokens:]))

    def call(*values: Any) -> Any:
        return callback(*[None] * tokens, *values)[tokens:]

    results, token = compat.emit_callback(own, call, op.operands[0] if tokens else None, operands)
    return [*[token] * tokens, *results]


def _context(ctx: Any, operands: Sequence[Any], results: Sequence[Any]) -> Any:
    return ctx.replace(primitive=None, avals_in=operands, avals_out=results, tokens_in=mlir.TokenSet(), tokens_out=None)


def _index_of(callback: Any) -> int:
    return int(_INDEX.findall(str(callback.attributes["mhlo.backend_config"]))[0])


def _types(values: Sequence[Any]) -> list[Any]:
    """None for a token."""
    return [
        jax.core.ShapedArray(tuple(v.type.shape), dtype_named(str(v.type.element_type)))
        if isinstance(v.type, ir.RankedTensorType)
        else None
        for v in values
    ]
