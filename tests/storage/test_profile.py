import dataclasses
import json
import math
import pathlib

import numpy as np
import pytest

from autoshard import AutoshardError, DeviceMesh, Hardware
from autoshard.hardware import presets

FIXTURE = pathlib.Path(__file__).parents[1] / "fixtures" / "profile-v1.toml"
TEXT = FIXTURE.read_text()
STORED = Hardware(
    name="two nodes",
    flops={"float32": 2e14, "bfloat16": 4e14},
    memory=80e9,
    memory_bandwidth=2.5e12,
    bandwidth=(2.5e10, 3e11),
    latency=(2e-5, 5e-6),
    read_bandwidth=2e12,
    matmul_bandwidth=3e12,
    op_factors={"convolution": 1.5},
    collective_factors={"all-reduce 0 1": (0.5, 1.25), "all-to-all": (1, 2)},
)


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "ours.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Hardware.load(path)

    return load


def edited(old, new):
    assert old in TEXT
    return TEXT.replace(old, new, 1)


def test_version_1_still_loads():
    assert DeviceMesh((2, 4), hardware=FIXTURE).hardware == STORED


def test_version_2_still_loads():
    assert Hardware.load(FIXTURE.with_name("profile-v2.toml")) == dataclasses.replace(STORED, platform="cuda")


def test_a_preset_that_was_saved_in_version_1_gets_its_platform(tmp_path):
    (tmp_path / "ours.toml").write_text(edited('"two nodes"', '"tpu-v4"'))
    assert Hardware.load(tmp_path / "ours.toml").platform == "tpu" and STORED.platform is None


@pytest.mark.parametrize("name", ["ours.toml", "ours.json"])
def test_every_figure_comes_back_exactly(tmp_path, name):
    random = np.random.default_rng(0)
    fields = ("flops", "memory", "memory_bandwidth", "bandwidth", "latency")
    noisy = [Hardware(**dict(zip(fields, 10 ** random.uniform(-12, 20, 5)))) for _ in range(20)]
    free = Hardware(flops=1, memory=math.inf, memory_bandwidth=math.inf, bandwidth=[math.inf, 1], name='a "b" \\ é\n')
    for hardware in (STORED, free, *noisy, *(presets.preset(preset, (4, 8)) for preset in presets.PRESETS)):
        hardware.save(tmp_path / name)
        assert Hardware.load(tmp_path / name) == hardware


def test_a_saved_profile_has_units(tmp_path):
    STORED.save(tmp_path / "ours.json")
    assert json.loads((tmp_path / "ours.json").read_text())["latency"] == ["20 us", "5 us"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"25 GB/s"', '"200 Gbit/s"'),
        ('"25 GB/s"', '"200Gbps"'),
        ('"25 GB/s"', "2.5e10"),
        ('"25 GB/s"', "25_000_000_000"),
        ('"20 us"', '"20 \N{MICRO SIGN}s"'),
        ('"20 us"', '" .02\N{NO-BREAK SPACE}ms "'),
        ('"400 TFLOP/s"', '"0.4 PFLOPS"'),
        ('"80 GB"', '"74.50580596923828125 GiB"'),
    ],
)
def test_other_spellings_of_a_figure(load, old, new):
    assert load(edited(old, new)) == STORED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_profile_saved_on_windows(load, encoding):
    assert load(edited("20 us", "20 \N{MICRO SIGN}s").replace("\n", "\r\n").encode(encoding)) == STORED


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("latency =", "latancy =", "'latancy' is not a field. Did you mean 'latency'"),
        ("latency =", "zzz =", "'zzz' is not a field. The fields are name, platform"),
        ('"300 GB/s"', '"300 GB"', r"bandwidth\[1\] is '300 GB'.*GB/s"),
        ('"300 GB/s"', '"300 gb/s"', r"bandwidth\[1\] is '300 gb/s'"),
        ('"2.5 TB/s"', '"2,5 TB/s"', "memory_bandwidth is '2,5 TB/s'"),
        ('"400 TFLOP/s"', '"400 TF"', "flops.bfloat16 is '400 TF'"),
        ("bfloat16 =", "bf16 =", "a key of flops is not a dtype"),
        ('"25 GB/s"', '"-25 GB/s"', "bandwidth must be a positive number"),
        ('"80 GB"', "80 GB", "line 4.*memory = 80 GB"),
        ('memory = "80 GB"', "", "memory is missing"),
        ("convolution = 1.5", 'latency = "1 us"', r"latency stands under \[op_factors\]"),
        ("convolution", "convolutions", "op_factors has the key 'convolutions'"),
        ("[1.0, 2.0]", "2.0", r"collective_factors\['all-to-all'\] must be two numbers"),
        ("version = 1", "version = 3", "version is 3.*Upgrade"),
        ("version = 1", "", "version is missing"),
    ],
)
def test_a_mistake_is_named_with_its_file(load, old, new, message):
    with pytest.raises(AutoshardError, match=f"ours.toml: .*{message}"):
        load(edited(old, new))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "version is missing"),
        ('{"version": 1, "memory": 1, "memory": 2}', "memory is given twice"),
        ('{"version": 1,\n', "line 2"),
        (bytes(range(256)), "ours.toml"),
    ],
)
def test_what_is_not_a_profile(load, content, message):
    with pytest.raises(AutoshardError, match=message):
        load(content)


def test_a_folder_that_is_not_there(tmp_path):
    with pytest.raises(AutoshardError, match="cannot write the hardware profile"):
        STORED.save(tmp_path / "missing" / "ours.toml")
