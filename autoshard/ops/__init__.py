"""One record per op: its factors, its cost, and its form on one device.

Each file here that has a ``RECORDS`` table is picked up, so adding an op touches one file. A key is an op's name, or
"@" and a pattern for the target of a custom call. An op without a record runs replicated.
"""

from autoshard.ops.record import Exchange, Record, Work
from autoshard.ops.rules import Rule, Strategy
from autoshard.ops.table import find_rules, record_named, record_of, rule_key

__all__ = ["Exchange", "Record", "Rule", "Strategy", "Work", "find_rules", "record_named", "record_of", "rule_key"]
