"""Pages that play videos in step. Each is one HTML file that needs no network."""

from pathlib import Path
from typing import Any

import jinja2

from h3run.files import write_whole
from h3run.schedule.plan import Plan


def write_page(path: Path, template: str, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    write_whole(path, environment.get_template(template).render(values))


def slots_for_page(plan: Plan) -> list[dict[str, object]]:
    return [
        {
            "start": slot.frames[0],
            "end": min(slot.frames[1], plan.num_frames),
            "clause": slot.clause,
            "told": "".join(sorted(slot.told_keys or ())),
            "asked": slot.pooled or "",
        }
        for slot in plan.shown_slots()
    ]
