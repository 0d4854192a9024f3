"""Key states, and the clause that each becomes."""

import re
from collections.abc import Mapping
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
TRAINED_PHRASES: dict[str, str] = read_config("wordings/trained")
_PHRASE_OF_MOTION = {"W": "forward", "S": "back", "A": "strafe_left", "D": "strafe_right"}
_PHRASE_OF_PAN = {"J": "pan_left", "L": "pan_right"}
_PHRASE_OF_TILT = {"I": "tilt_down", "K": "tilt_up"}
MOTIONS, PANS, TILTS = (
    {key: TRAINED_PHRASES[name] for key, name in names.items()}
    for names in (_PHRASE_OF_MOTION, _PHRASE_OF_PAN, _PHRASE_OF_TILT)
)
PLACEHOLDER = re.compile(r"\{(\w*)\}")
PRESETS: dict[str, str] = read_config("presets")

_LETTERS_RUN_TOGETHER = 3
_VERBS = {"move": {"go", "move", "walk", "run", "step", "strafe"}, "turn": {"turn", "look", "pan", "tilt", "rotate"}}
_DIRECTIONS = {
    "move": {"forward": "forward", "ahead": "forward", "back": "back", "backward": "back"}
    | {"left": "strafe-left", "right": "strafe-right"},
    "turn": {"left": "pan-left", "right": "pan-right", "up": "tilt-up", "down": "tilt-down"},
}
_STILL = {"none", "no", "op", "noop", "nothing", "null", "idle", "stop", "stand", "stay", "still", "wait"}
_FAST = {"fast", "sharp", "sharply", "quickly"}
_FILLERS = {"the", "to", "camera", "slow", "slowly"}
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
        words = [_word_keys(word) for word in ([part] if preset_name(part) else part.split())]
        if None in words:
            raise InputError(
                f"unknown key {part.strip()!r:.60}{preset_hint(part)} "
                f"Keys are {' '.join(KEYS)} or preset names, joined by +"
            )
        keys = keys.union(*filter(None, words))
    return frozenset(keys)


def _word_keys(word: str) -> KeyState | None:
    if preset := preset_name(word):
        return parse_keys(PRESETS[preset])
    letters = frozenset(word.upper())
    if word.isascii() and len(letters) == len(word) <= _LETTERS_RUN_TOGETHER and letters <= set(KEYS):
        return letters
    return None


def keys_in_words(written: str) -> str:
    """Where other tools write `pan-left fast`, the last word is F."""
    return written if preset_name(written) else re.sub(r"(?i)(?<![^\s,+])fast(?![^\s,+])", "F", written)


def meant_by(written: str) -> list[str]:
    """The presets that everyday words could mean, such as `turn left`. Two, if the words do not say which."""
    words = set(re.findall(r"[a-z]+", written.lower())) - _FILLERS
    if name := preset_name(written):
        return [name]
    if words and words <= _STILL:
        return ["still"]
    kinds = [kind for kind, verbs in _VERBS.items() if words & verbs] or list(_VERBS)
    is_fast = bool(words & _FAST)
    directions = words.difference(_FAST, *_VERBS.values()) or ({"forward"} if words & {"walk", "run"} else set())
    if len(directions) != 1:
        return []
    direction = directions.pop()
    names = [_DIRECTIONS[kind].get(direction.removesuffix("s")) for kind in kinds]
    return [full for name in names if name and (full := f"{name}-fast" if is_fast else name) in PRESETS]


def is_action(written: str) -> bool:
    """Whether this is keys, or words that mean some."""
    try:
        return bool(meant_by(written) or parse_keys(keys_in_words(written)))
    except InputError:
        return False


def preset_hint(written: str) -> str:
    """The end of a sentence that names something unknown: only what means the same, or is spelled nearly so."""
    meant = meant_by(written) or list(filter(None, [nearest(written.strip().lower(), PRESETS)]))
    return f"; did you mean {' or '.join(map(repr, meant))}?" if meant else "."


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
    """In the trained wording."""
    return clause_in(TRAINED_PHRASES, keys)


def clause_in(phrases: Mapping[str, str], keys: KeyState) -> str:
    keys, conjunction = clean_keys(keys), f" {phrases['conjunction']} "
    motions, pans, tilts = (
        [phrases[name] for key, name in names.items() if key in keys]
        for names in (_PHRASE_OF_MOTION, _PHRASE_OF_PAN, _PHRASE_OF_TILT)
    )
    turns = [f"{pan} {phrases['fast' if 'F' in keys else 'slow']}".strip() for pan in pans] + tilts
    parts = {
        "motion": conjunction.join(motions) or phrases["still"],
        "camera": conjunction.join(turns) or phrases["follows" if motions else "steady"],
    }
    clause = PLACEHOLDER.sub(lambda found: parts.get(found[1], found[0]), phrases["template"])
    return PLACEHOLDER.sub(lambda found: phrases[found[1]], clause)


@cache
def keys_by_clause() -> dict[str, KeyState]:
    """Every clause that keys make in the trained wording, with the cleaned keys that make it."""
    states = (frozenset(keys) for count in range(len(KEYS) + 1) for keys in combinations(KEYS, count))
    return {clause_for(keys): clean_keys(keys) for keys in states}
