"""What clients ask for, from a form or from JSON. A client can name no path and no address."""

import json
import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from h3run import limits
from h3run.documents import Document, decoded, errors_in, lower_names, parse_json
from h3run.errors import InputError
from h3run.schedule.timeline import DATA_URL, IMAGES, ImageFile, Prompt, Seed, Side, Steps, Time

_TOO_LARGE = f"the timeline is larger than the limit of {limits.TIMELINE_BYTES // 2**20} MiB"


def parsed(content: str | bytes) -> Any:
    """JSON. An image may make it large, but millions of values would take seconds to read."""
    text = content if isinstance(content, str) else decoded(content)
    if text.count(",") > limits.TIMELINE_BYTES // 2:
        raise InputError(_TOO_LARGE)
    return parse_json(text)


def timeline_fields(given: object) -> dict[str, Any]:
    """From JSON text, or from what that gave."""
    fields = parsed(given) if isinstance(given, str | bytes) else given
    if not isinstance(fields, dict):
        raise InputError('a timeline is a JSON object, such as {"preset": "forward"}')
    fields = lower_names(fields)
    without_images = {name: value for name, value in fields.items() if name not in IMAGES}
    shortest = json.dumps(without_images, separators=(",", ":"), ensure_ascii=False)
    if len(shortest.encode(errors="replace")) > limits.TIMELINE_BYTES:
        raise InputError(_TOO_LARGE)
    return fields


def _image(given: object) -> ImageFile | str:
    given = given.get("image_url") if isinstance(given, dict) else given
    if isinstance(given, bytes):
        return ImageFile(given)
    if isinstance(given, str) and DATA_URL.match(given):
        return given
    raise InputError("send the image itself, as a file or a base64 data: URL. The server opens no path and no address")


def _timeline(given: object) -> dict[str, Any]:
    fields = timeline_fields(given)
    for name in IMAGES:
        if fields.get(name) is not None:
            with errors_in(name):
                fields[name] = _image(fields[name])
    return fields


def _size(given: object) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*([0-9]{1,9})\s*[xX×]\s*([0-9]{1,9})\s*", str(given))):
        raise InputError(f"should be like 832x480, not {given!r:.60}")
    return int(match[1]), int(match[2])


def _unless_null(check: Callable[[object], object]) -> PlainValidator:
    return PlainValidator(lambda given: None if given is None else check(given))


class _Order(Document):
    prompt: Prompt | None = None
    timeline: Annotated[dict[str, Any] | None, _unless_null(_timeline)] = None
    seconds: Time | None = None
    seed: Seed | None = None
    num_inference_steps: Steps | None = None
    last_frame: Annotated[Any, _unless_null(_image)] = None
    attempts: Annotated[int, Field(ge=1, le=limits.ATTEMPTS)] = 1
    model: str | None = None  # OpenAI's client may name one. The answer names the one that is served
    user: str | None = None  # LiteLLM names its caller. It is not kept

    @property
    def overrides(self) -> dict[str, Any]:
        same_names = {"prompt": self.prompt, "seed": self.seed, "last_frame": self.last_frame}
        return same_names | {"duration": self.seconds, "steps": self.num_inference_steps}


class ShotOrder(_Order):
    input_reference: Annotated[Any, _unless_null(_image)] = None
    size: Annotated[tuple[int, int] | None, _unless_null(_size)] = None
    width: Side | None = None
    height: Side | None = None

    @property
    def overrides(self) -> dict[str, Any]:
        width, height = self.size or (self.width, self.height)
        if self.width not in (None, width) or self.height not in (None, height):
            raise InputError(
                f"size: is {width}x{height}, but width or height says otherwise. Give one or the other", "size"
            )
        return super().overrides | {"first_frame": self.input_reference, "width": width, "height": height}


def _reference(given: object) -> object:
    if isinstance(given, bytes):
        raise InputError('should be {"id": …} of one of this server\'s videos, not a file')
    given = parsed(given) if isinstance(given, str) and given.startswith("{") else given
    return given.get("id") if isinstance(given, dict) else given


class TakeOrder(_Order):
    video: Annotated[str, BeforeValidator(_reference)]
    at: Time | None = None
    allow_different_weights: bool = False
