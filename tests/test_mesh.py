import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType

import autoshard
from autoshard import AutoshardError, DeviceMesh, Hardware
from autoshard.mesh import as_device_mesh, links
from tests.harness import normal

FIGURES = {"flops": 1e12, "memory_bandwidth": 1e11, "memory": 1e9}


def test_devices_are_laid_out_in_order_with_default_names():
    mesh = DeviceMesh((2, 3))
    assert (mesh.shape, mesh.axis_names, mesh.size) == ((2, 3), ("x", "y"), 6)
    assert mesh.jax_mesh.devices.tolist() == [jax.devices()[:3], jax.devices()[3:6]]
    assert mesh.jax_mesh.axis_types == (AxisType.Auto,) * 2


@pytest.mark.parametrize("shape", [4, (4,), [4], np.array([4]), np.int64(4)])
def test_spellings_of_a_shape_give_equal_meshes(shape):
    assert {DeviceMesh(shape, "gpu")} == {DeviceMesh((4,), ["gpu"])}


def test_given_devices_keep_their_order():
    devices = jax.devices()[::-2]
    assert DeviceMesh((2, 2), devices=np.reshape(devices, (2, 2))).devices == tuple(devices)


def test_a_jax_mesh_keeps_its_names_and_devices():
    theirs = jax.make_mesh((4, 2), ("data", "model"))
    mesh = as_device_mesh(theirs)
    assert (mesh.shape, mesh.axis_names, mesh.devices) == ((4, 2), ("data", "model"), tuple(theirs.devices.flat))


def test_the_default_mesh_has_all_devices():
    assert as_device_mesh(None) == DeviceMesh(8)


def test_one_figure_stands_for_every_axis():
    mesh = DeviceMesh((2, 4), hardware=Hardware(**FIGURES, bandwidth=(1e9, 2e9), latency=1e-6))
    assert links(mesh) == [(1e9, 1e-6), (2e9, 1e-6)]


def test_a_mesh_larger_than_the_machine_plans_but_does_not_run():
    mesh = DeviceMesh((32, 8), hardware="h100")
    assert mesh.devices is None and isinstance(mesh.jax_mesh, AbstractMesh) and "no devices" in repr(mesh)
    step, x = autoshard.parallelize(lambda x: x @ x, mesh), normal(8, 8)
    assert step.plan(x).step_time > 0
    for action in (step, lambda _: Hardware.measure(mesh)):
        with pytest.raises(AutoshardError, match=r'needs 256 devices.*"jax_num_cpu_devices", 256'):
            action(x)


@pytest.mark.parametrize(
    ("name", "words"), [("h100", r"autoshard\[cuda\]"), ("tpu-v4", r"autoshard\[tpu\]"), ("cpu", "only")]
)
def test_compiling_for_an_absent_cluster_says_what_it_needs(name, words, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    step = autoshard.parallelize(lambda x: x @ x, DeviceMesh((32, 8), hardware=name))
    for action in (step.lower, step.audit):
        with pytest.raises(AutoshardError, match=words + r'.*"jax_num_cpu_devices", 256'):
            action(normal(8, 8))


def test_a_mesh_can_be_absent_though_this_machine_has_enough_devices():
    assert DeviceMesh(4, hardware="h100", devices="absent").devices is None
    with pytest.raises(AutoshardError, match="Pass hardware="):
        DeviceMesh(4, devices="absent")


def test_hardware_may_be_a_profile_but_a_presets_name_wins(tmp_path, monkeypatch):
    hardware = Hardware(**FIGURES, bandwidth=1e9)
    monkeypatch.chdir(tmp_path)
    for name in ("ours", "ours.toml", "h100"):
        hardware.save(name)
    assert all(DeviceMesh(2, hardware=path).hardware == hardware for path in ("ours", "ours.toml", tmp_path / "h100"))
    assert DeviceMesh(2, hardware="h100").hardware.name == "h100"


@pytest.mark.parametrize("shape", [(), 0, (2, -4), (2.0, 4), "2x4", None, (True, 2), ((2, 4),), np.array(2.5)])
def test_a_bad_shape(shape):
    with pytest.raises(AutoshardError, match=r"shape must be positive whole numbers, as in \(2, 4\)"):
        DeviceMesh(shape)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (4, 4)}, "needs 16 devices, but JAX has 8.*hardware="),
        ({"axis_names": ("x", "x")}, "axis_names.*repeats a name"),
        ({"axis_names": "xy"}, "axis_names must be 2 strings"),
        ({"axis_names": ("x", 1)}, "axis_names must be 2 strings"),
        ({"axis_names": ("x", "")}, "axis_names must be 2 strings"),
        ({"devices": [0, 1, 2, 3]}, r"devices must come from jax.devices\(\)"),
        ({"hardware": "h1000"}, "'h1000' is not a preset. Choose from .*h100"),
        ({"hardware": "missing.toml"}, "cannot read the hardware profile missing.toml"),
        ({"hardware": FIGURES}, "hardware must be a Hardware"),
        ({"hardware": Hardware(**FIGURES, bandwidth=(1, 2, 3))}, "bandwidth has 3 entries.*2 axes"),
        ({"hardware": Hardware(**FIGURES, bandwidth=1, latency=[0])}, "latency has 1 entries.*2 axes"),
        (
            {"hardware": Hardware(**FIGURES, bandwidth=1, collective_factors={"all-reduce 2": (1, 1)})},
            "'all-reduce 2'.*2 axes",
        ),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(AutoshardError, match=message):
        DeviceMesh(**{"shape": (2, 2)} | options)


@pytest.mark.parametrize(
    ("picked", "message"), [([0, 1, 2], "needs 4 devices, but devices holds 3"), ([0, 1, 1, 2], "devices repeats")]
)
def test_devices_that_do_not_match_the_shape(picked, message):
    with pytest.raises(AutoshardError, match=message):
        DeviceMesh((2, 2), devices=[jax.devices()[i] for i in picked])


def test_what_is_not_a_mesh():
    with pytest.raises(AutoshardError, match=r"mesh must be .* but got \(2, 4\)"):
        autoshard.parallelize(lambda x: x, (2, 4))
