"""Read users' JSON and TOML files into validated models, with errors that name the place."""

import json
import math
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from h3run import limits
from h3run.errors import InputError, nearest

Model = TypeVar("Model", bound=BaseModel)
_MISTAKES_SHOWN = 5
_TOO_DEEP = f"nested more than {limits.NESTING} levels deep, which is the limit"


class Document(BaseModel):
    """A part of a file that people write: field names in any letter case, and no unknown ones."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_by_name=True,
        defer_build=True,  # a command uses few of the documents that it imports
    )

    OTHER_NAMES: ClassVar[Mapping[str, str]] = {}
    """Other names that people give some fields, for the "did you mean" hint."""

    @model_validator(mode="before")
    @classmethod
    def _match_field_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        valid = [field.alias or name for name, field in cls.model_fields.items()]
        fields = lower_names(given)
        if unknown := next((name for name in fields if name not in valid), None):
            if meant := cls.OTHER_NAMES.get(unknown) or nearest(unknown, valid):
                raise ValueError(f"unknown field {unknown!r:.60}; did you mean {meant!r}?")
            raise ValueError(f"unknown field {unknown!r:.60}; the fields here are {', '.join(valid)}")
        return fields


class Described(Document):
    """A document whose fields' docstrings are shown to users. Reading them slows its import."""

    model_config = ConfigDict(use_attribute_docstrings=True)


def lower_names(fields: Mapping[Any, Any]) -> dict[str, Any]:
    lowered = {}
    for written, value in fields.items():
        if (name := str(written).strip().lower()) in lowered:
            raise InputError(f"the field {name!r} is given twice")
        lowered[name] = value
    return lowered


@contextmanager
def errors_in(place: object | None, setting: str | None = None) -> Iterator[None]:
    """Put a file's name, or a place in it, before any input error. One that names no setting gets `setting`."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error) if place is None else f"{place}: {error}", error.setting or setting) from None


def validate(model: type[Model], given: object) -> Model:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        first = error.errors()[:_MISTAKES_SHOWN]
        more = [f"and {error.error_count() - _MISTAKES_SHOWN} more"] if error.error_count() > _MISTAKES_SHOWN else []
        setting = next(map(str, first[0]["loc"]), None)
        raise InputError("\n  ".join([*map(_describe, first), *more]), setting) from None


def read_text(path: Path, errors: str = "strict", most_bytes: int = limits.FILE_BYTES) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    if len(content) > most_bytes:
        raise InputError(f"the file is larger than the limit of {most_bytes // 2**20} MiB")
    return decoded(content, errors)


def decoded(content: bytes, errors: str = "strict") -> str:
    try:
        return content.decode(json.detect_encoding(content), errors)
    except UnicodeDecodeError as error:
        raise InputError(f"byte {error.start} is not UTF-8 or UTF-16 text; save the file as UTF-8") from None


def parse_json(text: str, is_one_line: bool = False) -> Any:
    if not text.strip():
        raise InputError("the file is empty")
    try:
        # Objects arrive as tuples of pairs, so that a repeated key is still there to be found.
        return _checked(json.loads(text, object_pairs_hook=tuple), ())
    except json.JSONDecodeError as error:
        line = "" if is_one_line else f"line {error.lineno}, "
        raise InputError(f"not valid JSON at {line}column {error.colno}: {_cause(error)}") from None
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    except ValueError as error:
        raise InputError(str(error)) from None


def parse_toml(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"not valid TOML: {error}") from None
    except RecursionError:
        raise InputError(_TOO_DEEP) from None


def _cause(error: json.JSONDecodeError) -> str:
    """Name the usual mistakes in handwritten JSON, which the parser's own messages do not."""
    before, rest = error.doc[: error.pos], error.doc[error.pos : error.pos + 200]
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments; remove this one"
    if re.match(r",\s*[]}]", rest) or (rest.startswith(("]", "}")) and before.rstrip().endswith(",")):
        return "JSON allows no trailing comma before a closing bracket; remove it"
    if rest.startswith("'"):
        return 'JSON has no single quotes; use "'
    if re.search("[\u201c-\u201f\u2018\u00ab]", before.rpartition("\n")[2][-200:] + rest[:1]):
        return f'{error.msg}. This line has curly quotes, which neither open nor close text in JSON; use a straight "'
    return error.msg


def _checked(value: Any, place: tuple[str | int, ...]) -> Any:
    if len(place) > limits.NESTING:
        raise InputError(_TOO_DEEP)
    if isinstance(value, tuple):
        fields = {}
        for name, item in value:
            if name in fields:
                raise InputError(_at(place, f"the field {name!r} is given twice"))
            fields[name] = _checked(item, (*place, name))
        return fields
    if isinstance(value, list):
        return [item if type(item) is str else _checked(item, (*place, at)) for at, item in enumerate(value)]
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(_at(place, f"{json.dumps(value)} is not a finite number"))
    return value


def _describe(mistake: Any) -> str:
    message = mistake["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if mistake["type"] == "missing":
        message = "is missing"
    elif mistake["type"] in ("int_parsing", "float_parsing"):
        kind = "a whole number" if mistake["type"] == "int_parsing" else "a number"
        message = f"should be {kind}, not {mistake['input']!r:.60}"
    elif mistake["type"] == "model_type":
        message = "should be an object with named fields"
    elif mistake["type"] != "value_error" and not isinstance(mistake["input"], list | dict):
        message += f", not {mistake['input']!r:.60}"
    return _at(mistake["loc"], message)


def _at(place: Sequence[str | int], message: str) -> str:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place).lstrip(".")
    return f"{path}: {message}" if path else message
