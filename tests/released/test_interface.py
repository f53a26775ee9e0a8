"""What programs written against the first release rely on. Additions pass; removals and changes fail."""

import importlib

import pytest

from tests.released import interface, stored


def accepts_released_calls(now, released):
    """Whether every released parameter is in its place, and each new one is optional."""
    for side in ("positional", "keyword"):
        added = [parameter for parameter in now[side] if parameter not in released[side]]
        kept = now[side][: len(released[side])] if side == "positional" else [p for p in now[side] if p not in added]
        if kept != released[side] or not all("=" in parameter or parameter[0] == "*" for parameter in added):
            return False
    return True


def changes(now, released):
    def is_kept(name, entry):
        if isinstance(entry, dict) and isinstance(now.get(name), dict):
            return accepts_released_calls(now[name], entry)
        return name in now and now[name] == entry

    return [
        f"{name}: was {entry}, is {now.get(name, 'gone')}"
        for name, entry in released.items()
        if not is_kept(name, entry)
    ]


def test_public_names_stay_importable_from_their_modules():
    public = interface.public_objects()
    for name, module_name in stored.read("modules").items():
        module = importlib.import_module(module_name)
        is_module = module_name == f"lightning_bounds.{name}"
        assert public[name] is (module if is_module else getattr(module, name.rpartition(".")[2]))


@pytest.mark.parametrize("part", ["signatures", "state_keys", "logged_keys"])
def test_nothing_is_removed_or_changed(part):
    found = changes(getattr(interface, part)(), stored.read(part))
    assert not found, "\n".join(found)


@pytest.mark.parametrize(("recipe", "flags"), [pytest.param(*e, id=e[0]) for e in stored.read("recipe_flags").items()])
def test_recipes_keep_their_flags_and_defaults(recipe, flags):
    assert changes(interface.flags_of(recipe), flags) == []


@pytest.mark.parametrize(
    ("function", "is_accepted"),
    [
        (lambda a, b=1, *, c=2, d=3: None, True),
        (lambda a, b=1, new=0, *, c=2, newer=0, d=3: None, True),
        (lambda a, new=0, b=1, *, c=2, d=3: None, False),
        (lambda a, b=1, *, c=2, d=3, required: None, False),
        (lambda a, b=2, *, c=2, d=3: None, False),
        (lambda a, *, b=1, c=2, d=3: None, False),
        (lambda a, /, b=1, *, c=2, d=3: None, False),
        (lambda renamed, b=1, *, c=2, d=3: None, False),
        (lambda a, b=1, *, c=2: None, False),
    ],
)
def test_only_optional_additions_are_accepted(function, is_accepted):
    released = interface.parameters(lambda a, b=1, *, c=2, d=3: None)
    assert accepts_released_calls(interface.parameters(function), released) == is_accepted
