"""h3run plan"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from h3run.cli import options
from h3run.cli.output import say, show, show_json, table
from h3run.documents import errors_in
from h3run.errors import InputError
from h3run.loader.card import read_card
from h3run.routing.patch import ALL, DEFAULT_PATCH, Patch, Reach, RowGroup, load_patch
from h3run.schedule import explain, grid, planner
from h3run.schedule.plan import Plan
from h3run.schedule.reading import load_timeline
from h3run.schedule.timeline import Defaults, Timeline

_MOST_FOLDED_ROWS = 60


def plan(
    timeline: Annotated[Path | None, typer.Argument(help="A timeline. Default: the forward preset.")] = None,
    every_slot: Annotated[bool, typer.Option("--slots", help="List every slot and every loss.")] = False,
    routes: Annotated[bool, typer.Option("--routes", help="Show who may read whom.")] = False,
    route_slots: Annotated[
        str | None, typer.Option(help="The slots for --routes, such as 14-15. Default: 0-1.", metavar="LIST")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the plan as a PNG, SVG or PDF.", metavar="FILE")] = None,
    as_json: options.Json = False,
    strict: options.Strict = False,
    preset: options.Preset = None,
    actions: options.Actions = None,
    num_frames: options.NumFrames = None,
    duration: options.Duration = None,
    prompt: options.Prompt = None,
    prompt_at: options.PromptAt = None,
    event_at: options.EventAt = None,
    first_frame: options.FirstFrame = None,
    last_frame: options.LastFrame = None,
    model: options.Model = None,
    patch: options.Patch = None,
) -> None:
    """Show what the model will be told, and what is lost on the way. Needs no weights."""
    source, patch = timeline or {"preset": "forward"}, patch or DEFAULT_PATCH
    keys = {"preset": preset, "actions": actions, "num_frames": num_frames, "duration": duration}
    scene = {"prompt": prompt, "prompt_at": prompt_at, "event_at": event_at}
    loaded = load_timeline(source, **keys, **scene, first_frame=first_frame, last_frame=last_frame)
    defaults = read_card(model).defaults
    with errors_in(timeline):
        planned = planner.plan(loaded.with_defaults(defaults), strict=strict)
    notes = planned.notes + _image_notes(loaded, defaults)
    route_rows = _routes(planned, load_patch(patch), route_slots or "0-1") if routes or route_slots else None
    if plot:
        from h3run.schedule.plot import plot_plan

        plot_plan(planned, plot)
        say(f"wrote {plot}")

    if as_json:
        say(*notes[len(planned.notes) :])
        show_json(planned.model_dump(mode="json") | ({} if route_rows is None else {"routes": route_rows}))
        return
    losses = explain.describe_losses(planned, every_slot) or ["Nothing was lost."]
    show(
        _headline(planned),
        "",
        *_pass_table(planned, every_slot),
        *_slot_table(planned, every_slot),
        "",
        *losses,
        *notes,
    )
    if route_rows is not None:
        show("", *_route_table(route_rows, patch))


def _headline(planned: Plan) -> str:
    pooling = f", pooled by {planned.pooling}" if planned.pooling else ""
    passes = f"{planned.passes} passes" if planned.passes > 1 else "one pass"
    length = f"{planned.num_frames} frames ({planned.num_frames / grid.FPS:.2f} s)"
    slots = grid.either(sorted({grid.slot_count(it.pass_frames) for it in planned.chain}))
    return f"{length} in {passes} of {slots} slots, from {planned.level}{pooling}"


def _pass_table(planned: Plan, every_pass: bool) -> list[str]:
    if planned.passes == 1 and planned.chain[0].prompt is None:
        return []
    rows: list[Sequence[object]] = [("pass", "seconds", "frames", "prompt")]
    for index, it in enumerate(planned.chain if every_pass else planned.chain[:_MOST_FOLDED_ROWS]):
        (first, end), is_the_same = it.frames, index and it.prompt == planned.chain[index - 1].prompt
        prompt = "(none)" if it.prompt is None else "(the same)" if is_the_same else it.prompt
        rows.append((index, f"{first / grid.FPS:.2f}–{end / grid.FPS:.2f}", f"[{first}, {end})", prompt))
    unshown = planned.passes - len(rows) + 1
    return [*table(rows), *([f"… and {unshown} more passes: --slots lists everything."] if unshown else []), ""]


def _image_notes(timeline: Timeline, defaults: Defaults) -> list[str]:
    if not timeline.images:
        return []
    from h3run.schedule.images import notes_on_image

    try:
        size = timeline.size(defaults)
        return [note for name, image in timeline.images.items() for note in notes_on_image(image, size, name)]
    except InputError as error:
        return [f"This cannot be generated yet: {error}."]


def _slot_table(planned: Plan, every_slot: bool) -> list[str]:
    if not planned.slots:
        return ["There are no clauses: the model gets only the prompt and the first frame, with no mask."]
    runs = [[slot] for slot in planned.slots] if every_slot else explain.fold(planned.shown_slots())
    shown = runs if every_slot else runs[:_MOST_FOLDED_ROWS]
    rows = [("pass:slot" if planned.passes > 1 else "slots", "seconds", "frames", "asked", "keys", "clause", "losses")]
    for run in shown:
        start, end = run[0].frames[0], run[-1].frames[1]
        end = end if every_slot else min(end, planned.num_frames)
        rows.append(
            (
                explain.slot_names(planned, run),
                f"{start / grid.FPS:.2f}–{end / grid.FPS:.2f}",
                f"[{start}, {end})",
                explain.asked(run[0], every_slot),
                explain.told(run[0]),
                run[0].clause,
                " ".join(sorted({loss for slot in run for loss in slot.losses})),
            )
        )
    if shown == runs:
        return table(rows)
    return [*table(rows), f"… and {len(runs) - len(shown)} more rows: --slots lists everything."]


def _routes(planned: Plan, patch: Patch, chosen: str) -> list[dict[str, object]]:
    slots = options.parse_numbers(chosen, "--route-slots")
    if max(slots) >= planned.slots_in_pass:
        raise InputError(f"--route-slots: a pass has slots 0 to {planned.slots_in_pass - 1}, so no slot {max(slots)}")
    if not planned.clauses:
        patch.rules.reads.check_without_clauses()
        return []
    groups = [
        RowGroup("static"),
        *(RowGroup("clause", slot) for slot in slots),
        *(RowGroup("video", slot) for slot in slots),
    ]
    return [
        {
            "reader": reader.kind,
            "reader_slot": reader.slot,
            "key": key.kind,
            "key_slot": key.slot,
            "allowed": patch.rules.reads.allows(reader, key),
        }
        for reader in groups
        for key in groups
    ]


def _route_table(routes: list[dict[str, object]], patch: str) -> list[str]:
    if not routes:
        return ["With no clauses there is no mask: every row reads every row."]
    words: dict[object, object] = {"None": "-", "True": "yes", "False": "no"}
    rows = [[words.get(str(value), value) for value in route.values()] for route in routes]
    reads = load_patch(patch).rules.reads
    reaches = [(kind, *(_in_words(it) for _, it in row)) for kind, row in reads]
    return [
        f"Routes of {patch}. The reader (a query) may attend to the key, so information flows from key to reader.",
        "Static rows are the prompt, the first frame and the audio.",
        "",
        *table([("reader in slot k", "static", "clause", "video"), *reaches]),
        "",
        *table([("reader", "slot", "key", "slot", "allowed"), *rows]),
        "",
        "These are direct reads within one block. Where video slots read each other, a clause still reaches",
        "other slots indirectly, through those that read it.",
    ]


def _in_words(reach: Reach) -> str:
    if reach is None or reach == ALL:
        return "none" if reach is None else "all"
    first, last = (
        open_end if offset is None else f"k{offset:+}" if offset else "k"
        for offset, open_end in ((reach.first, "0"), (reach.last, "the last"))
    )
    return f"slot {first}" if first == last else f"slots {first} to {last}"
