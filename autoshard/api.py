"""``parallelize``: takes a function's arguments, finds their compiled program, and calls it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from autoshard import boundary, compat, executable, hosts, nesting, placement
from autoshard.arguments import Call, Parameters, abstract
from autoshard.cache import CACHE
from autoshard.compilation import Compilation, plan_key
from autoshard.errors import AutoshardError
from autoshard.mesh import (
    DeviceMesh,
    array_mesh,
    as_device_mesh,
    for_own_devices,
    require_devices,
    stands_in,
    target_of,
)
from autoshard.options import Options
from autoshard.plan import Plan, planned_shardings
from autoshard.planner import Planner
from autoshard.program import Trees, call_inline, check_values, describe_arguments, trace
from autoshard.recorder import Recorder
from autoshard.stages import marker
from autoshard.stages.pins import find_homes, within_stage
from autoshard.stages.planner import StagedPlanner


def parallelize(
    fn: Callable[..., Any] | None = None,
    mesh: DeviceMesh | jax.sharding.Mesh | None = None,
    *,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Sequence[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Sequence[str] | None = None,
    in_shardings: Any = None,
    out_shardings: Any = None,
    memory_limit: float | str | None = None,
    time_limit: float | None = None,
    solver: Any = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    stages: int | str | None = None,
    schedule: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    dump_dir: str | os.PathLike[str] | None = None,
) -> Any:
    """Like ``jax.jit``, but runs ``fn`` sharded over ``mesh``, in the layouts that are predicted to be fastest.

    Args:
        fn: A function written for one device. Without it, this returns a decorator.
        mesh: A ``DeviceMesh`` or a JAX mesh. By default all devices, as hosts x devices per host.
        static_argnums, static_argnames, donate_argnums, donate_argnames: As in ``jax.jit``.
        in_shardings, out_shardings: Pins: tree prefixes of ``PartitionSpec`` or ``NamedSharding``, in which None
            leaves the choice open.
        memory_limit: Bytes per device, or a text such as "40 GB". By default the hardware's memory.
        time_limit: Seconds for the solver. Without it the solver has a budget of work, and plans are reproducible.
        solver: A PuLP solver, or its name, to use in place of HiGHS.
        plan: A ``Plan``, or the path of a saved one, to follow instead of solving.
        stages: The number of pipeline stages, or "auto". They divide the slowest mesh axis.
        schedule: The order in which stages take their microbatches: "1f1b", the default, or "gpipe".
        cache_dir: A folder where plans persist between processes. By default ``AUTOSHARD_CACHE_DIR``, if set.
        dump_dir: A folder that receives the module after each step of the compiler.

    Example:
        >>> step = parallelize(train_step, DeviceMesh((2, 4)), donate_argnums=0)
        >>> state, loss = step(state, batch)
        >>> print(step.plan(state, batch))
    """
    planning = {
        "memory_limit": memory_limit,
        "time_limit": time_limit,
        "solver": solver,
        "plan": plan,
        "stages": stages,
        "schedule": schedule,
        "cache_dir": cache_dir,
        "dump_dir": dump_dir,
    }
    options = Options.checked(**planning)
    trees = {
        "donate_argnums": donate_argnums,
        "donate_argnames": donate_argnames,
        "in_shardings": in_shardings,
        "out_shardings": out_shardings,
    }
    given = [name for name, value in (trees | planning).items() if jax.tree.leaves(value)]

    def wrap(fn: Callable[..., Any]) -> Parallelized:
        if not callable(fn):
            raise AutoshardError(
                f"parallelize takes a function first, but got {fn!r}. As a decorator, write @parallelize(mesh=mesh)."
            )
        parameters = Parameters(fn, (static_argnums, static_argnames), (donate_argnums, donate_argnames))
        return Parallelized(fn, mesh, parameters, (in_shardings, out_shardings), options, given)

    return wrap if fn is None else wrap(fn)


class _Variant(NamedTuple):
    """What the function became for one signature. The cache owns the compilation, so that it can free it."""

    key: Hashable
    name: str
    trees: Trees


class _Imitation(NamedTuple):
    """A request for the function to be lowered for ``mesh``, and laid out as in another compilation's plan."""

    model: Compilation
    mesh: DeviceMesh
    splits_kernels: bool = True


class _Warm(NamedTuple):
    """The last call: how its arguments looked, and which of them had to be moved where."""

    look: tuple[Any, ...]
    variant: _Variant
    moves: list[tuple[int, Any]]


class Parallelized:
    """A function that ``parallelize`` has wrapped."""

    def __init__(
        self,
        fn: Callable[..., Any],
        mesh: Any,
        parameters: Parameters,
        pins: tuple[Any, Any],
        options: Options,
        given: Sequence[str] = (),
    ) -> None:
        """``given`` names the options that the user set, and that only a planned call honours."""
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._parameters, self._pins, self._options = fn, parameters, pins, options
        self._given = given
        self._variants: dict[Hashable, _Variant] = {}
        self._agreed: set[Hashable] = set()
        self._warm: _Warm | None = None
        if mesh is not None:
            self.mesh = self._checked(mesh)

    @functools.cached_property
    def mesh(self) -> DeviceMesh:
        """The default is found on first use, since a decorator may run before ``jax.distributed.initialize``."""
        return self._checked(None)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._parameters.flatten(args, kwargs)
        if not compat.outside_transformations() or jax.config.jax_disable_jit:
            return self._inline(args, kwargs)
        # Lists compare by identity first, and a step's results share their types and shardings with the last step's.
        # A deleted array must not get as far as XLA, which crashes on it in jax 0.10.
        array = compat.ArrayImpl
        leaves = [(x.aval, x.sharding, x.is_deleted()) if type(x) is array else _look_of(x) for x in call.leaves]
        look = (call.tree, call.static, compat.trace_context(), leaves)
        warm = self._warm
        if warm is None or warm.look != look or (compilation := CACHE.peek(warm.variant.key)) is None:
            compilation, warm = self._prepare_everywhere(call, look)
        self._warm = _Warm(look, warm.variant, warm.moves)
        for index, sharding in warm.moves:
            call.leaves[index] = placement.move(call.leaves[index], sharding, self.mesh)
        try:
            return jax.tree.unflatten(warm.variant.trees.result, compilation.executable()(*call.leaves))
        except compat.InternalFloatingPointError as error:
            raise FloatingPointError(
                f"invalid value ({error.ty}) encountered in {warm.variant.name}. To find the op, call it again under "
                "jax.disable_jit()."
            ) from None

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan for these arguments, which may be ``ShapeDtypeStruct``s. Nothing is allocated or compiled."""
        with hosts.at_work(self.mesh):
            compilation, variant = self._find(self._parameters.flatten(args, kwargs))
        return dataclasses.replace(compilation.plan, name=variant.name, trees=variant.trees)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The planned program. Once compiled, it takes the arguments that are not static, in their planned layouts."""
        compilation, variant = self._find_for_devices(self._parameters.flatten(args, kwargs))
        static = self._parameters.static.resolve(len(args))
        return compilation.lower(functools.partial(executable.lower_like_function, trees=variant.trees, static=static))

    def audit(self, *args: Any, **kwargs: Any) -> Any:
        """Compiles the step, and sets the predicted collectives and memory beside XLA's. Nothing is run."""
        with hosts.at_work(self.mesh):
            return self._find_for_devices(self._parameters.flatten(args, kwargs))[0].audit()

    def snapshot(
        self, path: str | os.PathLike[str], args: Sequence[Any], kwargs: Any = None, *, include_args: bool = True
    ) -> None:
        """Writes the program, mesh, plan and arguments to one file, for ``python -m autoshard.replay``."""
        from autoshard.storage import snapshot

        call = self._parameters.flatten(tuple(args), dict(kwargs or {}))
        compilation, _ = self._find(call)
        own = for_own_devices(self.mesh) if self.mesh.devices is None or stands_in(self.mesh) else self.mesh
        if compilation.planner.program.kernels or target_of(own).platform != target_of(self.mesh).platform:
            try:
                compilation, _ = self._find(call, _Imitation(compilation, own, splits_kernels=False))
            except (ValueError, NotImplementedError):  # only the accelerator has its kernels
                compilation, _ = self._find(call, _Imitation(compilation, self.mesh, splits_kernels=False))
        snapshot.write(path, compilation.planner.program, compilation.plan, call.leaves if include_args else None)

    def release(self) -> None:
        """Frees this function's plans and executables, once the calls in flight have returned."""
        self._warm = None
        variants, self._variants = self._variants, {}
        for variant in list(variants.values()):
            CACHE.discard(variant.key)

    def _checked(self, mesh: Any) -> DeviceMesh:
        checked = as_device_mesh(mesh)
        for option, pins in zip(("in_shardings", "out_shardings"), self._for_planning(self._pins, checked)):
            boundary.check_pins(option, pins, checked)
        return checked

    def _for_planning(self, pins: Any, mesh: DeviceMesh) -> Any:
        return jax.tree.map(lambda pin: within_stage(pin, mesh), pins) if self._options.is_staged else pins

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Under jit, grad or vmap, the outer transformation owns the program, and this is an ordinary jit."""
        nesting.warn_of_dropped(getattr(self._fn, "__name__", type(self._fn).__name__), self._given)
        positions, names = self._parameters.static
        jitted = jax.jit(self._fn, static_argnums=positions, static_argnames=names)
        return call_inline(jitted, lambda: self.mesh, args, kwargs)

    def _prepare_everywhere(self, call: Call, look: tuple[Any, ...]) -> tuple[Compilation, _Warm]:
        """Processes compare plans on a signature's first run. That much is the same in each, whatever it has cached."""
        signature = self._signature(call)
        if signature in self._agreed or not hosts.is_shared(self.mesh):
            return self._prepare(call, look)
        prepared = hosts.prepare_together(self.mesh, lambda: self._prepare(call, look), lambda found: found[0].plan)
        self._agreed.add(signature)
        return prepared

    def _signature(self, call: Call) -> Hashable:
        return call.tree, call.static, compat.trace_context(), _types_of(self._parameters, call)

    def _prepare(self, call: Call, look: tuple[Any, ...]) -> tuple[Compilation, _Warm]:
        require_devices(self.mesh, "run")
        compilation, variant = self._find_for_devices(call)
        check_values(call.leaves, compilation.planner.program.arguments)
        try:
            compilation.executable()
        except BaseException:
            CACHE.discard(variant.key)
            raise
        planned = enumerate(planned_shardings(compilation.plan, compilation.plan.arguments))
        return compilation, _Warm(
            look, variant, [(i, s) for i, s in planned if not placement.is_in_place(call.leaves[i], s)]
        )

    def _find_for_devices(self, call: Call) -> tuple[Compilation, _Variant]:
        """A plan is for the hardware's platform. Devices of another imitate it."""
        found = self._find(call)
        return self._find(call, _Imitation(found[0], for_own_devices(self.mesh))) if stands_in(self.mesh) else found

    def _find(self, call: Call, imitation: _Imitation | None = None) -> tuple[Compilation, _Variant]:
        """Traces and plans, unless this signature has been seen and its compilation is still cached."""
        signature = self._signature(call), imitation and (imitation.splits_kernels, target_of(imitation.mesh).platform)
        variant = self._variants.get(signature)
        if variant is not None and (compilation := CACHE.peek(variant.key)) is not None:
            return compilation, variant
        mesh, options, splits_kernels = self.mesh, self._options, True
        if imitation is not None:
            model, mesh, splits_kernels = imitation
            options = dataclasses.replace(options, plan=model.plan, stages=len(model.plan.stages))
        with Recorder(CACHE.count).step("trace"):
            program = trace(self._fn, self._parameters, call, mesh, marker.RULES, splits_kernels)
        static = {key for key, _, _ in call.static if isinstance(key, int)}
        entries = boundary.spread_pins(program, static, *self._pins)
        pins = boundary.read_pins(program, self._for_planning(entries, mesh), mesh)
        record = Recorder(CACHE.count, options.dump_dir, f"{program.name}.{program.fingerprint[:8]}")
        kind = StagedPlanner if options.is_staged else Planner
        planner = kind(program, mesh, pins, options, record, _source_of(self._fn), find_homes(entries[0], mesh))
        request = plan_key(planner)
        key = (request, array_mesh(mesh), options.cache_dir, options.dump_dir, program.identity, imitation is None)
        compilation = CACHE.get(key, lambda: Compilation(planner, request, imitates=imitation is not None))
        for old, stale in self._variants.copy().items():
            if stale.key not in CACHE:
                self._variants.pop(old, None)
        variant = self._variants[signature] = _Variant(key, program.name, program.trees)
        return compilation, variant


def _source_of(fn: Callable[..., Any]) -> str:
    code = getattr(inspect.unwrap(getattr(fn, "func", fn)), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else type(fn).__name__


def _look_of(leaf: Any) -> tuple[Any, ...]:
    """What decides how a leaf other than a plain JAX array is traced and moved."""
    if isinstance(leaf, np.ndarray):
        return type(leaf), leaf.shape, leaf.dtype
    if isinstance(leaf, jax.Array):
        return type(leaf), leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False), leaf.sharding, leaf.is_deleted()
    return (type(leaf),) if isinstance(leaf, (int, float, complex, np.generic)) else (object(),)


def _types_of(parameters: Parameters, call: Call) -> tuple[Any, ...]:
    try:
        return tuple([(x.shape, x.dtype, x.weak_type) for x in map(abstract, call.leaves)])
    except TypeError:
        describe_arguments(parameters, call)  # raises, naming the leaf
        raise
