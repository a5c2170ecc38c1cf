"""Input that is too large, too deep or ambiguous is refused by its cause, wherever it comes in."""

import fractions
import functools
import json
import os
import pathlib
import re
import sys
import threading
import zipfile

import jax.numpy as jnp
import pytest

import autoshard
from autoshard import AutoshardError, DeviceMesh, Hardware, Plan, ilp
from autoshard.replay import sources
from autoshard.storage import plan_cache, profile
from tests.harness import eager_mesh, normal

FIGURES = {"flops": 1e9, "memory_bandwidth": 1e9, "memory": 1e9, "bandwidth": 1e9}
TOML = "version = 1\nflops = 1\nmemory_bandwidth = 1\nbandwidth = 1\n"
DEEP = functools.reduce(lambda inner, _: [inner], range(20_000), [1])
FIXTURES = pathlib.Path(__file__).parent / "fixtures"

PROFILES = {
    "lists": ("a = " + "[" * 5000, "nested too deeply"),
    "tables": ("a = " + "{a = " * 5000, "nested too deeply"),
    "keys": ("a." * 100_000 + "a = 1", "nested too deeply"),
    "quoted keys": ("[" + "'a' . \"b\"." * 50_000 + "a]", "nested too deeply"),
    "json": ('{"a":' * 50_000, "nested too deeply"),
    "400 digits": (TOML + "memory = " + "9" * 400, "memory is too large"),
    "5000 digits": (TOML + "memory = " + "9" * 5000, "too large a number"),
    "hexadecimal": ("version = 0x" + "f" * 5000, "version is a number too large"),
    "exponent": (TOML + "memory = 1e999", "'1e999' is too large"),
    "json exponent": ('{"memory": 1e999}', "'1e999' is too large"),
    "with a unit": (TOML + 'memory = "1e300 PB"', "memory is too large"),
    "long text": (TOML + f'memory = "{"9" * 500_000} a b"', r"999\.\.\.\. Give a number"),
    "bits": (TOML + 'memory = "40 Gb"', "is in bits"),
}


@pytest.mark.parametrize("case", PROFILES)
def test_profiles(case, tmp_path):
    text, cause = PROFILES[case]
    (tmp_path / "profile").write_text(text)
    with pytest.raises(AutoshardError, match=cause):
        Hardware.load(tmp_path / "profile")


def test_a_profile_may_fill_its_limit(tmp_path):
    path = tmp_path / "profile"
    path.write_text((TOML + "memory = inf\n").ljust(profile.MAX_BYTES, "#"))
    assert Hardware.load(path).memory == float("inf")
    os.truncate(path, profile.MAX_BYTES + 1)
    with pytest.raises(AutoshardError, match="limit of 1 MB"):
        Hardware.load(path)


@pytest.mark.parametrize("load", [Hardware.load, Plan.load])
def test_an_endless_device_is_read_only_to_the_limit(load):
    with pytest.raises(AutoshardError, match=r"over the limit of \d+ MB"):
        load("/dev/zero")


def test_a_profile_can_come_through_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=["#" * 200_000 + f"\n{TOML}memory = 5"], daemon=True).start()
    assert Hardware.load(pipe).memory == 5


@pytest.mark.parametrize(
    "huge", [10**400, -(10**5000), fractions.Fraction(10**400, 3)], ids=["whole", "unprintable", "fraction"]
)
def test_huge_figures(huge):
    cases = [{name: huge} for name in (*FIGURES, "latency", "read_bandwidth", "matmul_bandwidth")]
    cases += [{"flops": {"float32": huge}}, {"bandwidth": [1, huge]}, {"op_factors": {"sort": huge}}]
    for case in [*cases, {"collective_factors": {"all-reduce": (1, huge)}}]:
        with pytest.raises(AutoshardError, match=f"{next(iter(case))}.* is too large a number"):
            Hardware(**FIGURES | case)


@pytest.mark.parametrize("case", [{"flops": 1e-320}, {"latency": 1e308}, {"op_factors": {"sort": 1e308}}])
def test_figures_whose_costs_would_overflow(case):
    with pytest.raises(AutoshardError, match=r"too (large|small) a number to price"):
        Hardware(**FIGURES | case)


@pytest.mark.parametrize("name", [*FIGURES, "latency", "name", "platform", "op_factors"])
def test_deep_figures(name):
    with pytest.raises(AutoshardError, match=f"{name}.*nested too deeply"):
        Hardware(**FIGURES | {name: DEEP})


@pytest.mark.parametrize("option", ["memory_limit", "time_limit", "stages"])
def test_huge_and_deep_options(option):
    for value, cause in [(10**400, "too large"), (-(10**5000), "too large"), (DEEP, "nested too deeply")]:
        with pytest.raises(AutoshardError, match=f"{option}.*{cause}"):
            autoshard.parallelize(jnp.sum, **{option: value})


@pytest.mark.parametrize("shape", [10**400, (2**20, 2**20), (2**13, 2**12)], ids=["axis", "product", "planned"])
def test_huge_meshes(shape):
    with pytest.raises(AutoshardError, match=r"may have up to (16,777,216|4,294,967,296)"):
        autoshard.parallelize(jnp.sum, DeviceMesh(shape, hardware="h100")).plan(jnp.ones(8))


@pytest.mark.parametrize("key", [float, int, complex, None, "float", "int", "uint", "complex", "long", "f8", "i4"])
def test_dtypes_without_a_width_in_bits(key):
    with pytest.raises(AutoshardError, match=r"of flops is ambiguous.*NumPy reads it as"):
        Hardware(**FIGURES | {"flops": {key: 1e9}})


def test_dtypes_that_say_their_width():
    rates = dict.fromkeys(["half", "double", jnp.bfloat16, jnp.dtype("f4"), "int4", "float8_e5m2"], 1e9)
    assert set(Hardware(**FIGURES | {"flops": rates}).flops) == {
        *("float16", "float64", "bfloat16", "float32", "int4", "float8_e5m2")
    }


@pytest.mark.parametrize(
    ("pattern", "value", "cause"),
    [
        (r'("compute_time": )[^,]+', "9" * 400, "compute_time is too large"),
        (r'("compute_time": )[^,]+', "9" * 5000, "too large a number"),
        (r'("memory": )"[^"]+"', "9" * 400, "memory is too large"),
        (r'("compute_time": )[^,]+', "[" * 50_000, "nested too deeply"),
    ],
    ids=["field", "digits", "hardware", "nesting"],
)
def test_plan_files_and_the_plan_cache(pattern, value, cause, tmp_path):
    path = tmp_path / "key.plan.json"
    path.write_text(re.sub(pattern, rf"\g<1>{value}", (FIXTURES / "plan-v1.json").read_text(), count=1))
    with pytest.raises(AutoshardError, match=cause):
        Plan.load(path)
    with pytest.warns(UserWarning, match=cause):
        assert plan_cache.read(tmp_path, "key") is None


def test_a_plan_with_the_largest_float_opens_again(tmp_path):
    autoshard.parallelize(jnp.sum, eager_mesh(2), memory_limit=sys.float_info.max).plan(normal(2)).save(tmp_path / "p")
    assert Plan.load(tmp_path / "p").memory_limit == sys.float_info.max


@pytest.mark.parametrize(
    ("devices", "compression", "cause"),
    [
        ("9" * 18, zipfile.ZIP_STORED, "devices is too large"),
        ("9" * 5000, zipfile.ZIP_STORED, "too large a number"),
        ("[" * 50_000, zipfile.ZIP_DEFLATED, "nested too deeply"),
        ("8", zipfile.ZIP_BZIP2, "cannot be unpacked within a limit"),
    ],
    ids=["devices", "digits", "nesting", "bzip2"],
)
def test_snapshots(devices, compression, cause, tmp_path):
    manifest = zipfile.Path(min(FIXTURES.glob("snapshot-v1-*.zip")), "snapshot.json").read_text()
    with zipfile.ZipFile(tmp_path / "snapshot", "w", compression) as archive:
        archive.writestr("snapshot.json", re.sub(r'("devices": )\d+', rf"\g<1>{devices}", manifest))
    with pytest.raises(AutoshardError, match=cause), sources.read(tmp_path / "snapshot"):
        pass


def test_replay_reads_no_device():
    with pytest.raises(AutoshardError, match="a pipe or a device"), sources.read(pathlib.Path("/dev/zero")):
        pass


@pytest.mark.parametrize(
    ("cost", "cause"),
    [("9" * 400, "too large"), ("9" * 5000, "too large"), ("-1e308", "too large"), ("[" * 50_000, "nested too deeply")],
    ids=["float", "digits", "negative", "nesting"],
)
def test_solver_problems(cost, cause, tmp_path):
    nodes = {"costs": [[7]], "intervals": [[0, 1]], "usages": [[1]]}
    text = json.dumps({"problem": {"nodes": nodes, "edges": {"nodes": [], "costs": []}}})
    (tmp_path / "problem").write_text(text.replace("7", cost))
    with pytest.raises(ValueError, match=cause):
        ilp.read_problem(tmp_path / "problem")
