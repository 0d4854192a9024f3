"""Key states, and the clause that each becomes."""

import re
from functools import cache, lru_cache
from itertools import combinations

from h3run.errors import InputError, nearest
from h3run.resources import read_config

KeyState = frozenset[str]

KEYS = "WASDIJKLF"
NO_KEYS: KeyState = frozenset()
MOVEMENT_KEYS: KeyState = frozenset("WASD")
CAMERA_KEYS: KeyState = frozenset("IJKLF")
OPPOSED = ("WS", "AD", "IK", "JL")
MOTIONS = {"W": "walks forward", "S": "walks backward", "A": "strafes left", "D": "strafes right"}
PANS = {"J": "pans left", "L": "pans right"}
TILTS = {"I": "tilts down", "K": "tilts up"}
PRESETS: dict[str, str] = read_config("presets")

_LETTERS_RUN_TOGETHER = 3
_PRESET_BY_LETTERS = {name.replace("-", ""): name for name in PRESETS}


def preset_name(written: str) -> str | None:
    """The preset meant by `pan-left`, `Pan Left` or `pan_left`."""
    return _PRESET_BY_LETTERS.get(re.sub(r"[\s_-]", "", written.lower()))


@lru_cache(maxsize=4096)
def parse_keys(written: str) -> KeyState:
    """Read `W`, `w + j`, `WJF` or `forward+pan-left`. The empty text is no keys."""
    if not written.strip():
        return NO_KEYS
    keys: set[str] = set()
    for part in re.split(r"[+,]", written):
        if not part.strip():
            raise InputError(f"{written!r:.60} has a separator with no key beside it")
        for word in [part] if preset_name(part) else part.split():
            keys |= _word_keys(word)
    return frozenset(keys)


def _word_keys(word: str) -> KeyState:
    if preset := preset_name(word):
        return parse_keys(PRESETS[preset])
    letters = frozenset(word.upper())
    if word.isascii() and len(letters) == len(word) <= _LETTERS_RUN_TOGETHER and letters <= set(KEYS):
        return letters
    # "walk" is spelled most like "back", so also look for what a word means.
    meant = (name for name, keys in PRESETS.items() if keys and word.lower() in clause_for(parse_keys(keys)))
    closest = nearest(word.upper(), KEYS) if len(word) == 1 else next(meant, nearest(word.lower(), PRESETS))
    raise InputError(
        f"unknown key {word!r:.60}; the nearest valid one is {closest!r}. "
        f"Keys are {' '.join(KEYS)} or preset names, joined by +"
    )


@cache
def format_keys(keys: KeyState) -> str:
    return "+".join(key for key in KEYS if key in keys)


@cache
def cancelled_keys(keys: KeyState) -> KeyState:
    return frozenset(key for pair in OPPOSED if keys >= set(pair) for key in pair)


@cache
def clean_keys(keys: KeyState) -> KeyState:
    """The keys that reach the clause: opposing keys cancel, and F needs a pan."""
    left = keys - cancelled_keys(keys)
    return left if left & PANS.keys() else left - {"F"}


@cache
def clause_for(keys: KeyState) -> str:
    keys = clean_keys(keys)
    motions = [words for key, words in MOTIONS.items() if key in keys]
    turns = [f"{words} {'sharply' if 'F' in keys else 'slowly'}" for key, words in PANS.items() if key in keys]
    turns += [words for key, words in TILTS.items() if key in keys]
    camera = " and ".join(turns) or ("follows him" if motions else "holds steady")
    return f"the man {' and '.join(motions) or 'stands still'}, camera {camera}"


@cache
def keys_by_clause() -> dict[str, KeyState]:
    """Every clause that keys can make, with the cleaned keys that make it."""
    states = (frozenset(keys) for count in range(len(KEYS) + 1) for keys in combinations(KEYS, count))
    return {clause_for(keys): clean_keys(keys) for keys in states}
