"""The lowering rules under which kernels stay single ops, and callbacks take one form on every platform."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun
from jax.extend.mlir import ir
from jax.interpreters import mlir as jax_mlir

from autoshard import compat, passes
from autoshard.hardware import Target
from autoshard.ir import Module, mlir
from autoshard.kernels import attention, mosaic_gpu, pallas, partitioned, splittable
from autoshard.kernels.base import Equation, struct
from autoshard.layout import Grid
from autoshard.ops import kernel as kernel_op
from autoshard.ops.custom_call import FLOPS
from autoshard.ops.kernel import Kernel

_EQUATIONS: dict[str, type[Equation]] = {
    **dict.fromkeys(attention.PRIMITIVES, attention.Attention),
    pallas.PRIMITIVE: pallas.PallasCall,
    mosaic_gpu.PRIMITIVE: mosaic_gpu.MosaicGpuKernel,
}
_CALLBACKS = ("pure_callback", "io_callback", "debug_callback", "debug_print")
_HINTS = "mhlo.frontend_attributes"

Rules = list[tuple[Any, Callable[..., Any]]]


class Lowering:
    """One lowering of a traced function. Without ``axes``, the sizes of a mesh's by name, kernels are lowered whole."""

    def __init__(self, target: Target, axes: dict[str, int] | None) -> None:
        self._target, self._axes = target, axes
        self._is_wide = jax.config.jax_enable_x64
        self.kernels: list[Kernel] = []
        #: Whether the module is other than JAX's own rules would have made it.
        self.has_kernels = False

    def rules(self) -> Rules:
        """Only for the primitives that exist by now, so that nothing has to be imported for them."""
        rules: Rules = [(p, self._partitioned) for p in compat.primitives_named([partitioned.PRIMITIVE])]
        rules += [(p, self._callback) for p in compat.primitives_named(_CALLBACKS) if self._target.platform != "cpu"]
        if self._axes is not None:
            rules += [(p, self._equation) for p in compat.primitives_named(_EQUATIONS)]
            rules.append((splittable.call_p, self._splittable))
        return rules

    def _callback(self, ctx: Any, *operands: Any, **params: Any) -> Any:
        """JAX's forms for accelerators need their backend. ``expansion`` makes them from this one."""
        self.has_kernels = True
        return compat.lower_for_cpu(ctx, *operands, **params)

    def _equation(self, ctx: Any, *operands: Any, **params: Any) -> Any:
        self.has_kernels = True
        if not _can_wait(ctx, params):
            return _tagged(ctx, *operands, **params)
        return self._stand_in(ctx, operands, _EQUATIONS[ctx.primitive.name](ctx, params, tuple(self._axes or ())))

    def _splittable(self, ctx: Any, *operands: Any, function: Any) -> Any:
        if compat.is_manual(ctx):
            return compat.own_rule(ctx)(ctx, *operands, function=function)
        return self._stand_in(ctx, operands, splittable.SplittableCall(function, self._lower))

    def _partitioned(self, ctx: Any, *operands: Any, **params: Any) -> Any:
        """One that its callback cannot split is lowered as its body, whose ops may have rules of their own."""
        if self._axes and params["partition"] and _can_wait(ctx, params) and not params["call"].effects:
            names, shape = tuple(self._axes), tuple(self._axes.values())
            if (rule := compat.sharding_rule(ctx, params, jax.sharding.AbstractMesh(shape, names))) is not None:
                kernel = partitioned.Partitioned(params, rule, names, self._lower)
                if kernel.can_split(Grid.for_search(shape, [1.0] * len(shape), [])):
                    return self._stand_in(ctx, operands, kernel)
        return jax_mlir.lower_fun(jaxpr_as_fun(params["call"]), multiple_results=True)(ctx, *operands)

    def _stand_in(self, ctx: Any, operands: Sequence[Any], kernel: Kernel) -> Any:
        number = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), len(self.kernels))
        self.kernels.append(kernel)
        self.has_kernels = True
        attrs = {"call_target_name": ir.StringAttr.get(kernel_op.TARGET), kernel_op.NUMBER: number}
        types = compat.ir_types(ctx, ctx.avals_out)
        return list(ir.Operation.create("stablehlo.custom_call", types, list(operands), attrs).results)

    def _lower(self, fn: Callable[..., Any], types: Sequence[Any]) -> Module:
        """What is inside a kernel, to be priced."""
        inner = Lowering(self._target, self._axes)
        with compat.with_shardy(), compat.without_mesh(), jax.enable_x64(self._is_wide):
            traced = jax.jit(lambda *arrays: fn(*arrays), keep_unused=True).trace(*map(struct, types))
            lowered, _ = compat.lower(traced, self._target.platform, inner.rules() + _unconstrained())
        module = mlir.read(compat.stablehlo(lowered))
        kernel_op.attach(module, inner.kernels, self._target)
        passes.inline_calls(module)
        return module


def final_rules() -> Rules:
    """For the lowering on shards. An audit finds each kernel's FLOPs in the compiled program."""
    return [(primitive, _tagged) for primitive in compat.primitives_named(_EQUATIONS)] + _unconstrained()


def _unconstrained() -> Rules:
    """Inside a kernel, a sharding constraint has nothing left to split."""
    return [(primitive, lambda ctx, x, **_: [x]) for primitive in compat.primitives_named(["sharding_constraint"])]


def _can_wait(ctx: Any, params: dict[str, Any]) -> bool:
    """Whether the call is a pure function of plain arrays, outside any ``shard_map``."""
    types = [*ctx.avals_in, *ctx.avals_out]
    is_plain = all(type(x) is jax.core.ShapedArray and x.memory_space == jax.memory.Space.Device for x in types)
    has_effects = ctx.tokens_in.effects() or getattr(params.get("compiler_params"), "has_side_effects", False)
    return is_plain and bool(ctx.avals_out) and not has_effects and not compat.is_manual(ctx)


def _tagged(ctx: Any, *operands: Any, **params: Any) -> Any:
    """JAX's own lowering, with the kernel's FLOPs written on its call."""
    results = compat.own_rule(ctx)(ctx, *operands, **params)
    call: Any = results[0].owner if len(results) else None
    while getattr(call, "name", "") in ("stablehlo.transpose", "stablehlo.reshape"):
        call = call.operands[0].owner
    if getattr(call, "name", "") == "stablehlo.custom_call":
        flops = _EQUATIONS[ctx.primitive.name](ctx, params).flops(None)
        hints = {hint.name: hint.attr for hint in call.attributes[_HINTS]} if _HINTS in call.attributes else {}
        call.attributes[_HINTS] = ir.DictAttr.get(hints | {FLOPS: ir.StringAttr.get(f"{flops:.0f}")})
    return results
