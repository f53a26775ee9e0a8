"""Spells the names of classes, groups and layers so that a logger takes each, and keeps them apart."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from lightning_bounds.dashboard.keys import entry_of, is_headline

# By pool of names, such as "mlflow <class>": the spelling of each name that has been logged.
Spellings = dict[str, dict[str, str]]

_LONGEST_RESPELLING = 80
_NOT_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?|.*[ .]", re.IGNORECASE)


@dataclass(frozen=True)
class NameRules:
    """What one logger does to the name at the end of a key.

    Args:
        title: Tells these rules from others in a checkpoint.
        dropped: A pattern of the characters that the logger drops.
        encoding: That of the logger's file.
        is_path: A name must be a relative path in its normal form.
        is_file: A name becomes a file, so it cannot be another's folder too.
        is_on_windows: That file is on Windows.
        ignores_case: Names that differ only in case are one.
    """

    title: str
    dropped: str | None = None
    encoding: str = "utf-8"
    is_path: bool = False
    is_file: bool = False
    is_on_windows: bool = False
    ignores_case: bool = False

    def kept(self, name: str) -> str | None:
        """What the logger makes of the name, or None if it refuses it or leaves no letter or digit of it."""
        left = re.sub(self.dropped, "", name) if self.dropped else name
        parts = left.split("/")
        is_refused = (
            (left != name and not any(map(str.isalnum, left)))
            or left.encode(self.encoding, "replace").decode(self.encoding) != left
            or (self.is_path and not {"", ".", ".."}.isdisjoint(parts))
            or (self.is_on_windows and any(map(_NOT_ON_WINDOWS.fullmatch, parts)))
        )
        return None if is_refused else left

    def clash(self, one: str, other: str) -> bool:
        if self.ignores_case:  # A database that ignores case ignores trailing spaces too.
            one, other = one.casefold().rstrip(), other.casefold().rstrip()
        return one == other or (self.is_file and (one.startswith(f"{other}/") or other.startswith(f"{one}/")))


def _marked(start: str, whole: str, length: int) -> str:
    digest = hashlib.sha256(whole.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"{start[: length - len(digest) - 1]}-{digest}"


def _in_letters(character: str) -> str:
    plain = unicodedata.normalize("NFKD", character)[0]
    if plain.isascii() and (plain.isalnum() or plain in "_-"):
        return plain
    if character in "+#":
        return "_plus" if character == "+" else "_sharp"
    return "_" if character.isascii() else f"u{ord(character):04x}"


def respelled(name: str) -> str:
    """A spelling that every logger takes: the name in ASCII letters, and a hash that keeps it apart from others.

    >>> respelled("C++"), respelled("猫")
    ('C_plus_plus-f1deb75f', 'u732b-a810bf84')
    """
    return _marked("".join(map(_in_letters, name)), name, _LONGEST_RESPELLING)


def shortened(tag: str, length: int) -> str:
    return tag if len(tag) <= length else _marked(tag, tag, length)


def _settle(rules: NameRules, names: Iterable[str], others: Iterable[str], known: dict[str, str]) -> None:
    """Add the new `names` to those `known`, whose spellings never change. `others` may be logged later."""
    if not (new := [name for name in dict.fromkeys(names) if name not in known]):
        return
    kept = {name: rules.kept(name) for name in (*new, *others)}
    # "C" has the first claim to its key, before "C++"; and "a" before "a/b".
    for name in sorted(new, key=lambda name: (kept[name] != name, name.count("/"))):
        rivals = list(known.values())
        if (spelling := kept[name]) != name:
            rivals += [left for other, left in kept.items() if left is not None and other != name]
        attempt = name
        while spelling is None or any(rules.clash(spelling, rival) for rival in rivals):
            spelling = attempt = respelled(attempt)
        known[name] = spelling


def _by_pool(keys: Iterable[str], rules: NameRules) -> dict[str, dict[str, str]]:
    """The name at the end of each detail key. All keys of one class share its spelling, whatever groups are named."""
    pools: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        if not is_headline(key) and (entry := entry_of(key)) is not None:
            pools[f"{rules.title} {entry.name.partition('/')[2]}"][key] = key.partition("/")[2]
    return pools


def spelled_tags(
    keys: Mapping[str, str], recorded: Iterable[str], rules: NameRules, spellings: Spellings
) -> dict[str, str]:
    """The tag to give the logger in place of each of ours.

    A name stays as the logger would keep it, unless it is refused or would be taken for another.

    Args:
        keys: The key of each tag.
        recorded: All keys of the measurement, also those that are not logged.
        rules: The logger's.
        spellings: Those chosen so far in this run. The new ones are added.
    """
    others, ends = _by_pool(recorded, rules), dict[str, tuple[str, str]]()
    for pool, names in _by_pool(keys.values(), rules).items():
        known = spellings.setdefault(pool, {})
        _settle(rules, names.values(), others[pool].values(), known)
        ends |= {key: (name, known[name]) for key, name in names.items()}
    return {tag: tag.removesuffix(ends[key][0]) + ends[key][1] if key in ends else tag for tag, key in keys.items()}
