"""Other words for the same keys."""

from functools import lru_cache
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from h3run import limits
from h3run.documents import Document
from h3run.resources import read_config, shipped
from h3run.schedule.keys import PLACEHOLDER, TRAINED_PHRASES, KeyState, clause_in, keys_by_clause

Phrase = Annotated[str | None, Field(max_length=limits.CLAUSE_CHARACTERS)]


class Wording(Document):
    """The phrases that differ from the trained ones. configs/wordings/trained.toml says what each is for."""

    template: Phrase = None
    subject: Phrase = None
    pronoun: Phrase = None
    conjunction: Phrase = None
    forward: Phrase = None
    back: Phrase = None
    strafe_left: Phrase = None
    strafe_right: Phrase = None
    still: Phrase = None
    pan_left: Phrase = None
    pan_right: Phrase = None
    slow: Phrase = None
    fast: Phrase = None
    tilt_up: Phrase = None
    tilt_down: Phrase = None
    follows: Phrase = None
    steady: Phrase = None

    def clause(self, keys: KeyState) -> str:
        return _clause(self, keys)

    @property
    def is_trained(self) -> bool:
        return all(self.clause(keys) == clause for clause, keys in keys_by_clause().items())

    @model_validator(mode="after")
    def _makes_clauses(self) -> Self:
        for name, phrase in self.model_dump(exclude_none=True).items():
            allowed = [] if name in ("subject", "pronoun") else ["subject", "pronoun"]
            allowed += ["motion", "camera"] if name == "template" else []
            if unknown := [it for it in PLACEHOLDER.findall(phrase) if it not in allowed]:
                known = ", ".join(f"{{{it}}}" for it in allowed) or "none"
                raise ValueError(f"{name} cannot hold {{{unknown[0]:.60}}}. Its placeholders are: {known}")
        for keys in keys_by_clause().values():
            if not 0 < len(clause := self.clause(keys).strip()) <= limits.CLAUSE_CHARACTERS:
                raise ValueError(f"a clause has 1 to {limits.CLAUSE_CHARACTERS} characters, and not {clause!r:.60}")
        return self


@lru_cache(maxsize=4096)
def _clause(wording: Wording, keys: KeyState) -> str:
    return clause_in(TRAINED_PHRASES | wording.model_dump(exclude_none=True), keys)


def _phrases_by_name(given: Any) -> Any:
    """A record keeps the phrases and not the name, so a shipped wording may change."""
    if not isinstance(given, str):
        return given
    names = sorted(path.stem for path in (shipped("configs") / "wordings").glob("*.toml"))
    if (name := given.strip().lower()) not in names:
        raise ValueError(f'unknown wording {given!r:.60}. Give {", ".join(names)}, or phrases such as {{"subject": …}}')
    return {} if name == "trained" else read_config(f"wordings/{name}")


GivenWording = Annotated[Wording, BeforeValidator(_phrases_by_name, json_schema_input_type=Wording | str)]
