"""Traces a function into a program for one device."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from autoshard import compat
from autoshard.arguments import Call, Parameters, abstract
from autoshard.errors import AutoshardError
from autoshard.hardware import Target, absent
from autoshard.hardware.target import TARGETS, UNNAMED
from autoshard.kernels import splittable
from autoshard.kernels.lowering import Lowering
from autoshard.mesh import DeviceMesh, array_mesh, stands_in, target_of
from autoshard.ops.kernel import Kernel

#: A kernel that is already lowered, as one in a ``shard_map`` is, names the files and the machine that it came from.
_KERNEL_CODE = re.compile(r"(@(?:tpu_custom_call|mosaic_gpu\w*|\S*triton\S*)\([^)]*\)) \{.*\} : ")


class Leaf(NamedTuple):
    """An array that a program takes or returns."""

    path: str
    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool = False
    donated: bool = False

    def struct(self, sharding: Any = None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=sharding, weak_type=self.weak_type)


class Trees(NamedTuple):
    """The tree of ``(args, kwargs)``, with None for each static argument, and the tree of the result."""

    arguments: Any
    result: Any

    @staticmethod
    def flat(arguments: int, results: int) -> Trees:
        """For a function that takes and returns this many arrays."""
        return Trees(jax.tree.structure(((0,) * arguments, {})), jax.tree.structure((0,) * results))


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """An MLIR module, and what its entry function takes and returns after one token for each ordered effect."""

    name: str
    mlir: Any
    arguments: Sequence[Leaf]
    results: Sequence[Leaf]
    trees: Trees
    host: compat.HostSide = dataclasses.field(default_factory=compat.HostSide)
    target: Target = UNNAMED
    #: What the module's kernel calls stand for, and whether anything in it is other than JAX's own lowering.
    kernels: Sequence[Kernel] = ()
    has_kernels: bool = False
    #: Why it was lowered for another target than the mesh's, if it was.
    remark: str = ""

    @property
    def toolchain(self) -> str:
        """What, besides the function, decides the module that it is lowered to."""
        return f"jax {jax.__version__} for {self.target.platform}{' with kernels' * self.has_kernels}"

    @functools.cached_property
    def _text(self) -> str:
        return self.mlir.operation.get_asm(enable_debug_info=False, assume_verified=True).partition("\n")[2]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Covers what a plan depends on: not source locations, the function's name, or the code of its kernels."""
        text = _KERNEL_CODE.sub(r"\1 : ", self._text) if self.has_kernels else self._text
        kernels = [repr((kernel.rule, kernel.work(None, self.target))) for kernel in self.kernels]
        return hashlib.sha256("".join([text, *kernels]).encode()).hexdigest()

    @functools.cached_property
    def identity(self) -> Hashable:
        """Equal, within a process, for programs of one fingerprint that also compute the same."""
        code = hashlib.sha256(self._text.encode()).digest() if self.has_kernels else None
        return code, tuple(map(id, (*self.host.callbacks, *self.kernels)))


def describe_arguments(parameters: Parameters, call: Call) -> list[Leaf]:
    leaves = []
    for leaf, (path, donated) in zip(call.leaves, parameters.describe(call)):
        try:
            struct = abstract(leaf)
        except TypeError:
            raise AutoshardError(
                f"argument {path} is a {type(leaf).__name__}, not an array. Pass an array, or name it in "
                "static_argnums or static_argnames."
            ) from None
        leaves.append(Leaf(path, struct.shape, struct.dtype, struct.weak_type, donated))
    return leaves


def check_values(leaves: Sequence[Any], arguments: Sequence[Leaf]) -> None:
    for leaf, described in zip(leaves, arguments):
        if isinstance(leaf, jax.ShapeDtypeStruct):
            raise AutoshardError(f"argument {described.path} is only a shape. Pass an array, or call step.plan().")
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise AutoshardError(
                f"argument {described.path} has been deleted, perhaps by donation. Pass the state that the last call "
                "returned."
            )


def trace(
    fn: Callable[..., Any],
    parameters: Parameters,
    call: Call,
    mesh: DeviceMesh,
    rules: Sequence[Any] = (),
    splits_kernels: bool = True,
) -> Program:
    """``rules`` pairs primitives with lowering rules that replace their own.

    The function is traced as if for one device, which leaves every layout open. If it needs the meshes and explicit
    shardings that ``jax.jit`` would have shown it, it is traced again with those.
    """
    arguments = describe_arguments(parameters, call)
    positions, names = parameters.static
    # JAX keeps each trace, and the module that it was lowered to, for as long as the traced function lives.
    jitted = jax.jit(functools.partial(fn), static_argnums=positions, static_argnames=names, keep_unused=True)

    def attempt(context: Any, shardings: Iterable[Any] = itertools.repeat(None)) -> Program:
        args, kwargs = call.rebuild(map(Leaf.struct, arguments, shardings))
        with context, compat.with_shardy(), splittable.device_count(mesh.size * splits_kernels), _naming_extras():
            traced = jitted.trace(*args, **kwargs)
            _check(traced, mesh)
            if (captured := _mesh_of(map(_explicit_sharding, traced.jaxpr.consts))) is not None:
                with jax.set_mesh(captured):  # JAX lowers an explicitly sharded constant only within its mesh
                    traced = jitted.trace(*args, **kwargs)
            lowered = _lower(traced, mesh, rules, splits_kernels)
        outputs, tree = jax.tree.flatten_with_path(traced.out_info)
        results = [Leaf(f"result{jax.tree_util.keystr(path)}", x.shape, x.dtype, x.weak_type) for path, x in outputs]
        name = getattr(fn, "__name__", type(fn).__name__)
        return Program(name=name, arguments=arguments, results=results, trees=Trees(call.tree, tree), **lowered)

    ambient = jax.sharding.get_abstract_mesh()
    explicit = [_explicit_sharding(leaf) for leaf in call.leaves]
    try:
        try:
            if ambient.empty:
                return attempt(
                    _only_mesh(AbstractMesh((), (), abstract_device=_tpu_of(mesh) or ambient.abstract_device))
                )
            return attempt(_only_mesh(ambient.update(axis_types=(AxisType.Auto,) * len(ambient.axis_names))))
        except (RuntimeError, ValueError) as error:
            if not _asks_for_mesh(error):
                raise
        # A mesh in context clashes with any other that the function names, so ours is set only for one that asks.
        ours = mesh.jax_mesh.abstract_mesh
        return attempt(_only_mesh(ours.update(abstract_device=_tpu_of(mesh) or ours.abstract_device)))
    except Exception as error:
        if isinstance(error, AutoshardError) or not (ambient.explicit_axes or any(explicit)):
            raise
    return attempt(contextlib.nullcontext(), explicit)


def _lower(traced: Any, mesh: DeviceMesh, rules: Sequence[Any], splits_kernels: bool) -> dict[str, Any]:
    """For the mesh's target. Where its devices are not here, a function that JAX has only for the CPU is taken so."""

    def lower(target: Target) -> dict[str, Any]:
        lowering = Lowering(target, dict(zip(mesh.axis_names, mesh.shape)) if splits_kernels else None)
        lowered, host = compat.lower(traced, target.platform, [*lowering.rules(), *rules])
        found = {"kernels": tuple(lowering.kernels), "has_kernels": lowering.has_kernels, "target": target}
        lowering.kernels.clear()  # JAX's caches hold the rules
        return {"mlir": compat.stablehlo(lowered), "host": host, **found}

    target = target_of(mesh)
    try:
        return lower(target)
    except (NotImplementedError, ValueError, RuntimeError) as error:
        if target.platform != "cpu" and (mesh.devices is None or stands_in(mesh)):
            with contextlib.suppress(NotImplementedError, ValueError, RuntimeError):
                cause = str(error).partition("\n")[0]
                remark = f"JAX cannot lower the function for {target.platform} here ({cause}), so the CPU's is planned"
                return lower(TARGETS["cpu"]) | {"remark": remark}
        raise


def _tpu_of(mesh: DeviceMesh) -> Any:
    """What a kernel that asks for its chip is told, on any host."""
    if target_of(mesh).platform != "tpu":
        return None
    if mesh.devices is not None and not stands_in(mesh):
        return mesh.jax_mesh.abstract_mesh.abstract_device
    chip = absent.tpu_of(mesh.hardware)
    return chip and compat.abstract_tpu(*chip)


@contextlib.contextmanager
def _naming_extras() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "cuDNN is not detected" not in str(error):
            raise
        raise AutoshardError(
            'JAX needs its CUDA plugin to trace cuDNN attention, even for a plan. Run pip install "autoshard[cuda]", '
            "which works without a GPU."
        ) from error


def call_inline(jitted: Callable[..., Any], mesh: Callable[[], DeviceMesh], args: Any, kwargs: Any) -> Any:
    """Calls a function within someone else's transformation, giving it the mesh if it or its arguments need one."""
    try:
        return jitted(*args, **kwargs)
    except (RuntimeError, ValueError) as error:
        if "incompatible devices" in str(error):
            whole = NamedSharding(array_mesh(mesh()), jax.P())
            args, kwargs = jax.tree.map(
                lambda x: jax.device_put(x, whole) if isinstance(x, jax.Array) else x, (args, kwargs)
            )
            return jitted(*args, **kwargs)
        if not _asks_for_mesh(error):
            raise
    devices = mesh().jax_mesh

    @jax.jit
    def on_mesh() -> Any:
        with jax.sharding.use_abstract_mesh(devices.abstract_mesh):
            jax.lax.with_sharding_constraint(0, NamedSharding(devices, jax.P()))  # tells jit which devices are meant
            return jitted(*args, **kwargs)

    return on_mesh()


def _asks_for_mesh(error: Exception) -> bool:
    """Whether JAX raised this because a bare ``PartitionSpec`` met no mesh."""
    return any(words in str(error) for words in ("non-empty mesh", "context mesh cannot be empty"))


@contextlib.contextmanager
def _only_mesh(context: AbstractMesh) -> Iterator[None]:
    with jax.set_mesh(None), jax.sharding.use_abstract_mesh(context):
        yield


def _explicit_sharding(leaf: Any) -> Any:
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes else None


def _mesh_of(shardings: Iterable[Any]) -> Any:
    return next((sharding.mesh for sharding in shardings if sharding is not None), None)


def _check(traced: Any, mesh: DeviceMesh) -> None:
    if any(isinstance(constant, jax.Ref) for constant in traced.jaxpr.consts):
        raise AutoshardError(
            "the function closes over a jax.Ref, which is not supported. Pass its value as an argument, and return "
            "the new one."
        )
    if mesh.size > 1 and (refused := compat.one_device_effects(traced)):
        raise AutoshardError(
            f"the function has an ordered effect ({type(refused[0]).__name__}), which JAX cannot run on several "
            "devices. Pass ordered=False to jax.debug.print or jax.debug.callback, or use "
            "io_callback(..., ordered=True)."
        )
