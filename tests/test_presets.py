import itertools
import math
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

from autoshard import DeviceMesh
from autoshard.hardware import presets


def stand_ins(kind, count=8, per_process=8, limit=None, **extra):
    """Objects with what detection reads of a device. ``extra`` maps an attribute to a function of the number."""
    vendor = "rocm 7" if "AMD" in kind else "cuda 12"
    return [
        SimpleNamespace(
            device_kind=kind,
            platform="tpu" if kind.startswith("TPU") else "cpu" if kind == "cpu" else "gpu",
            process_index=i // per_process,
            client=SimpleNamespace(process_index=lambda: 0, runtime_type="pjrt", platform_version=vendor),
            memory_stats=lambda: limit and {"bytes_limit": limit},
            **{name: value(i) for name, value in extra.items()},
        )
        for i in range(count)
    ]


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("cpu", "cpu"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA A100 80GB PCIe", "a100"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("TPU v4", "tpu-v4"),
        ("TPU v5 lite", "tpu-v5e"),
        ("TPU v5e", "tpu-v5e"),
        ("TPU v5", "tpu-v5p"),
        ("TPU v6 lite", "tpu-v6e"),
        ("TPU7x", "tpu-7x"),
        ("TPU8i", "tpu-8i"),
        ("TPU8t", "tpu-8t"),
    ],
)
def test_known_devices_are_detected_without_a_warning(kind, name):
    with warnings.catch_warnings(action="error"):
        assert presets.detect(stand_ins(kind), (2, 4)).name == name


@pytest.mark.parametrize(
    ("kind", "name"), [("AMD Instinct MI300X", "a100"), ("NVIDIA RTX A1000", "a100"), ("TPU v3", "tpu-v5e")]
)
def test_an_unknown_device_gets_a_warning_and_its_own_memory(kind, name):
    with pytest.warns(UserWarning, match=f"no figures for '{kind}'.*'{name}'.*Hardware.measure"):
        hardware = presets.detect(stand_ins(kind, limit=12e9), (8,))
    assert (hardware.name, hardware.memory) == (name, 12e9)


def test_the_warning_points_at_the_users_line(monkeypatch):
    monkeypatch.setattr(presets, "PRESETS", {"cpu": presets.PRESETS["h100"]})
    with pytest.warns(UserWarning, match="no figures for 'cpu'") as caught:
        DeviceMesh(2)
    assert caught[0].filename == __file__


def test_memory_is_what_jax_may_use_or_else_the_presets():
    assert presets.detect(stand_ins("NVIDIA H100", limit=60e9), (8,)).memory == 60e9
    assert presets.detect(stand_ins("NVIDIA H100"), (8,)).memory == 80e9


@pytest.mark.parametrize(
    ("devices", "name", "crosses"),
    [
        (stand_ins("NVIDIA H100", per_process=4), "h100", (True, False)),
        (stand_ins("NVIDIA H100", per_process=1, slice_index=lambda i: 0), "h100", (False, False)),
        (stand_ins("NVIDIA H100", per_process=1, slice_index=lambda i: i % 2), "h100", (False, True)),
        (stand_ins("TPU v4", per_process=4), "tpu-v4", (False, False)),
        (stand_ins("TPU v4", per_process=4, slice_index=lambda i: i // 4), "tpu-v4", (True, False)),
        (stand_ins("cpu", per_process=4, slice_index=lambda i: 0), "cpu", (True, False)),
    ],
)
def test_an_axis_is_slow_where_its_devices_are_on_different_nodes(devices, name, crosses):
    figures, hardware = presets.PRESETS[name], presets.detect(devices, (2, 4))
    assert list(zip(hardware.bandwidth, hardware.latency)) == [figures.across if x else figures.inside for x in crosses]


def test_a_preset_fills_nodes_in_order():
    assert DeviceMesh((4, 2, 4), hardware="h100").hardware.bandwidth == (5e10, 4.5e11, 4.5e11)
    for shape in itertools.product((1, 2, 3, 4, 16), repeat=3):
        nodes = np.arange(math.prod(shape)).reshape(shape) // 8
        assert presets.preset("h100", shape) == presets.preset("h100", shape, nodes)


@pytest.mark.parametrize("name", presets.PRESETS)
def test_each_preset_is_slower_from_memory_to_node_to_network(name):
    hardware = DeviceMesh((2, presets.PRESETS[name].devices_per_node), hardware=name).hardware
    assert hardware.bandwidth[0] < hardware.bandwidth[1] < hardware.memory_bandwidth < math.inf
    assert hardware.latency[0] > hardware.latency[1]


def test_names_may_be_typed_loosely():
    assert {DeviceMesh(2, hardware=name).hardware.name for name in ("TPU v5e", "tpu_v5e", " tpu-V5E")} == {"tpu-v5e"}
