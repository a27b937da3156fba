"""A program that was written against one release works with every later one."""

from tests.public_surface import pinned, surface


def test_nothing_public_has_changed_or_gone():
    assert sorted(pinned() - set(surface())) == []


def test_nothing_becomes_public_by_accident():
    assert sorted(set(surface()) - pinned()) == [], "if that is meant, run: python -m tests.public_surface"
