"""Random programs on random meshes give the numbers of ``jax.jit``. ``python -m tests.fuzz`` runs many more."""

import pytest

from tests.fuzz.cases import KINDS, check_seed, is_split


@pytest.mark.parametrize("kind", KINDS)
def test_random_programs_on_random_meshes(kind, thorough):
    plans = list(map(check_seed, range(KINDS.index(kind), 400 if thorough else 32, len(KINDS))))
    assert sum(map(is_split, plans)) >= len(plans) / 2
