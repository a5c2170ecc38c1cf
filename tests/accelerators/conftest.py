"""These tests compile with XLA's real GPU or TPU compiler, for devices that are not here. Nothing is run."""

import dataclasses

import pytest

import autoshard


@pytest.fixture
def platform(request):
    if (chosen := request.config.getoption("--platform")) is None:
        pytest.skip("run by make test-accelerators")
    for mark in request.node.iter_markers("only"):
        if chosen != mark.args[0]:
            pytest.skip(f"for {mark.args[0]}")
    return chosen


@pytest.fixture
def mesh(platform):
    """Four chips that are said to be slow, so that even small programs are worth splitting."""
    chips = autoshard.DeviceMesh((2, 2), hardware={"cuda": "h100", "tpu": "tpu-v5e"}[platform], devices="absent")
    slow = dataclasses.replace(chips.hardware, flops=1e8, memory_bandwidth=1e8, bandwidth=1e9, latency=1e-9)
    return autoshard.DeviceMesh((2, 2), hardware=slow, devices="absent")
