"""A setting is declared once, and everything else follows from that."""

import pytest

from autotune import Settings, config
from autotune.settings import DERIVED, Traits
from autotune.tuner import identity
from autotune.tuner.candidates import CANDIDATES


@pytest.mark.parametrize("name", Settings.model_fields)
def test_every_setting_declares_its_traits_and_its_candidates(name):
    metadata = Settings.model_fields[name].metadata
    assert sum(isinstance(item, Traits) for item in metadata) == 1
    assert (name in CANDIDATES) != (name in DERIVED)


def test_a_new_setting_changes_a_stored_digest_only_where_it_is_used():
    class Newer(Settings):
        novelty: bool = False

    old = config.load(model="a.py:m", dataset="a.py:d").config
    idle, used = (old.model_copy(update={"baseline": Newer(novelty=on)}) for on in (False, True))
    stamps = [identity.stamp(each, identity.Setup()) for each in (old, idle, used)]
    assert stamps[0] == stamps[1] != stamps[2]
