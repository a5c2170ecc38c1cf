import math

import numpy as np
import pytest

from autoshard import AutoshardError
from autoshard.units import format_bytes, format_seconds, parse_bytes


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("40GB", 4e10),
        ("40 gb", 4e10),
        ("37.5 GiB", 37.5 * 2**30),
        (" .5tb ", 5e11),
        ("4e10", 4e10),
        ("+40 KB", 4e4),
        ("2 gib", 2**31),
        ("inf", math.inf),
        ("512 B", 512),
        (4e10, 4e10),
        (np.int64(1024), 1024),
        (math.inf, math.inf),
    ],
)
def test_sizes_are_read(size, expected):
    assert parse_bytes(size, "memory_limit") == expected


@pytest.mark.parametrize("size", ["", "GB", "40 G", "40 gigs", "-1 GB", "0 GB", "4,0 GB", 0, -1, math.nan, True, [1]])
def test_bad_sizes_are_named(size):
    with pytest.raises(AutoshardError, match=r'memory_limit=.* is not a positive size.*"40 GB"'):
        parse_bytes(size, "memory_limit")


@pytest.mark.parametrize("size", ["40 Gb", "40Mb", "1 Tb", "8 Kb", "37.5 Gib", "40 Gbit", "40 gbits", "8 gigabits"])
def test_bits_are_refused(size):
    with pytest.raises(AutoshardError, match=r"memory_limit=.* is in bits"):
        parse_bytes(size, "memory_limit")


def test_figures_are_written_in_three_digits():
    assert [format_bytes(n) for n in (0, 999, 999.6e6, 1234567, 4e10)] == ["0 B", "999 B", "1 GB", "1.23 MB", "40 GB"]
    assert [format_seconds(s) for s in (0, 2.5e-6, 0.0421, 1234)] == ["0 s", "2.5 us", "42.1 ms", "1234 s"]
