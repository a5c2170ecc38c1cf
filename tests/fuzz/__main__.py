"""Runs the fuzzer on a range of seeds, and counts the programs that were really split: python -m tests.fuzz 0 5000"""

import argparse
import collections
import os
import sys
import traceback

import jax

import autoshard
from tests.conftest import quick_flags
from tests.fuzz.cases import KINDS, check_seed, is_split

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("start", type=int)
parser.add_argument("stop", type=int)
parser.add_argument("--thorough", action="store_true", help="use XLA's default code generation, which is slower")
options = parser.parse_args()
if not options.thorough:
    os.environ.setdefault("XLA_FLAGS", quick_flags())

counts = {kind: collections.Counter() for kind in KINDS}
for seed in range(options.start, options.stop):
    count = counts[KINDS[seed % len(KINDS)]]
    try:
        plan = check_seed(seed)
        count.update(agree=1, split=is_split(plan), communicate=bool(plan.collectives))
    except Exception:
        count.update(fail=1)
        print(f"seed {seed} fails: {traceback.format_exc(-1)}", flush=True)
    if seed % 50 == 49:
        autoshard.clear_cache()
        jax.clear_caches()
for kind, count in counts.items():
    print(f"{kind}:", ", ".join(f"{count[name]} {name}" for name in ("agree", "fail", "split", "communicate")))
sys.exit(any(count["fail"] for count in counts.values()))
