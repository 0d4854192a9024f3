"""h3run presets, h3run schema"""

from h3run.cli import options
from h3run.cli.output import show, show_json, table
from h3run.schedule.keys import PRESETS, clause_for, parse_keys
from h3run.schedule.timeline import Timeline


def presets(as_json: options.Json = False) -> None:
    """List the eleven presets."""
    rows = [(name, keys, clause_for(parse_keys(keys))) for name, keys in PRESETS.items()]
    columns = ("preset", "keys", "clause")
    if as_json:
        show_json([dict(zip(columns, row, strict=True)) for row in rows])
    else:
        show(*table([columns, *rows]))


def schema() -> None:
    """Print the timeline's JSON Schema, for editors."""
    show_json({"$schema": "https://json-schema.org/draft/2020-12/schema", **Timeline.model_json_schema()})
