"""A plan as one picture: each key as asked and as told to the model, over the slot grid."""

from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from h3run.errors import InputError
from h3run.files import whole_file
from h3run.schedule import grid
from h3run.schedule.explain import new_prompts
from h3run.schedule.keys import KEYS, MOTIONS, PANS, TILTS
from h3run.schedule.plan import Loss, Plan, PlannedPass, Slot

_FORMATS = (".png", ".svg", ".pdf")
_MEANINGS = MOTIONS | PANS | TILTS | {"F": "sharply"}
_ASKED, _HELD, _TOLD, _LOST = "#8a94a3", "#cdd3dc", "#1f6fd0", "#d1342f"
_LOSS_COLOURS: dict[Loss, str] = {
    **dict.fromkeys(("conflict", "dropped", "order"), _LOST),
    **dict.fromkeys(("duration", "ignored"), "#e08a00"),
    **dict.fromkeys(("rollover", "shift"), "#7a5cc4"),
}
_PROMPT = "#fbe7b5"
_MOST_GRID_LINES, _MOST_PROMPTS = 400, 40
_PROMPT_END = 45  # characters at each end of a long prompt: an event is at its end

Bar = tuple[int, int]  # first frame, and frames


def plot_plan(plan: Plan, path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"a plot's name must end in one of {', '.join(_FORMATS)}, not {path.name}")
    slots = plan.shown_slots()
    if not slots or any(slot.told_keys is None for slot in slots):
        raise InputError("a plot shows keys, and this timeline's clauses are not made of keys")
    losses = [loss for loss in _LOSS_COLOURS if any(loss in slot.losses for slot in slots)]

    prompts = new_prompts(plan) if len(new_prompts(plan)) > 1 else []
    height = 4.2 + 0.3 * (len(losses) + len(prompts[:_MOST_PROMPTS]))
    figure = Figure(figsize=(min(10 + plan.passes, 24), height), dpi=110, layout="constrained")
    axes = figure.subplots()
    _draw_grid(axes, plan, slots)
    for lane, key in enumerate(KEYS):
        _draw_key(axes, lane, key, slots)
    for lane, loss in enumerate(losses, len(KEYS)):
        bars = [_bar(slot) for slot in slots if loss in slot.losses]
        axes.broken_barh(bars, (lane - 0.25, 0.5), facecolor=_LOSS_COLOURS[loss], edgecolor=_LOSS_COLOURS[loss])

    lanes = [f"{_MEANINGS[key]}  {key}" for key in KEYS] + [f"loss: {loss}" for loss in losses]
    _draw_prompts(axes, len(lanes), prompts, plan.num_frames)
    lanes += [f"prompt at {planned.frames[0] / grid.FPS:.2f} s" for planned in prompts[:_MOST_PROMPTS]]
    axes.set_yticks(range(len(lanes)), lanes)
    axes.set_ylim(len(lanes) - 0.5, -0.5)
    axes.hlines([lane + 0.5 for lane in range(len(lanes))], 0, plan.num_frames, colors="#e3e6ea", linewidths=0.6)
    axes.axhline(len(KEYS) - 0.5, color="black", linewidth=0.8)
    axes.tick_params(axis="y", length=0)
    legend = {"asked": _ASKED, "held over": _HELD, "told to the model": _TOLD, "cancelled or ignored": _LOST}
    handles = [Patch(color=colour, label=label) for label, colour in legend.items()]
    if plan.padding_frames:
        handles.append(Patch(facecolor="none", edgecolor=_HELD, hatch="//", label="padding"))
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    with whole_file(path) as scratch:
        figure.savefig(scratch, format=path.suffix.lower()[1:])


def _draw_grid(axes: Axes, plan: Plan, slots: list[Slot]) -> None:
    full_height = axes.get_xaxis_transform()
    if len(slots) <= _MOST_GRID_LINES:
        axes.vlines([slot.frames[0] for slot in slots], 0, 1, transform=full_height, colors="#d5d9df", linewidths=0.6)
        joins = [planned.frames[0] for planned in plan.chain[1:]]
        axes.vlines(joins, 0, 1, transform=full_height, colors="black", linewidths=0.8, linestyles="dashed")
    if plan.padding_frames:
        axes.axvspan(plan.num_frames - plan.padding_frames, plan.num_frames, fill=False, hatch="//", color=_HELD)
    axes.set_xlim(0, plan.num_frames)
    axes.xaxis.set_visible(False)
    axes.secondary_xaxis("bottom", (lambda f: f / grid.FPS, lambda s: s * grid.FPS)).set_xlabel("seconds")  # type: ignore[operator]

    top = axes.secondary_xaxis("top")
    if plan.passes == 1:
        top.set_ticks([sum(slot.frames) / 2 for slot in slots], [str(slot.slot) for slot in slots], fontsize=7)
        top.tick_params(length=0)
    else:
        passes = range(0, plan.passes, max(1, plan.passes // 20))
        top.set_ticks([plan.chain[index].frames[0] for index in passes], [str(index) for index in passes])
    top.set_xlabel("slot" if plan.passes == 1 else "pass")


def _draw_prompts(axes: Axes, first_lane: int, prompts: list[PlannedPass], frames: int) -> None:
    """A lane for each, so that the words have room however few its frames are."""
    ends = [*(planned.frames[0] for planned in prompts[1:]), frames]
    for lane, (planned, end) in enumerate(zip(prompts[:_MOST_PROMPTS], ends, strict=False), first_lane):
        first, words = planned.frames[0], " ".join((planned.prompt or "").split())
        axes.broken_barh([(first, end - first)], (lane - 0.4, 0.8), facecolor=_PROMPT, zorder=3)
        words = words if len(words) <= 2 * _PROMPT_END else f"{words[:_PROMPT_END]} … {words[-_PROMPT_END:]}"
        x, side = (first, "left") if first < frames / 2 else (end, "right")
        axes.text(x, lane, f" {words} ", ha=side, va="center", fontsize=8, parse_math=False, clip_on=True, zorder=4)


def _draw_key(axes: Axes, lane: int, key: str, slots: list[Slot]) -> None:
    def is_told(slot: Slot) -> bool:
        return key in (slot.told_keys or ())

    def asked_frames(held: bool) -> Iterable[Bar]:
        for slot in (slot for slot in slots if (slot.source == "held") == held):
            if slot.raw is not None:
                yield from ((slot.frames[0] + index, 1) for index, keys in enumerate(slot.raw) if key in keys)
            elif key in (slot.pooled or "") or is_told(slot):
                yield _bar(slot)

    lost = (_bar(slot) for slot in slots if key in (slot.pooled or "") and not is_told(slot))
    for bars, top, colour in (
        (asked_frames(held=False), -0.38, _ASKED),
        (asked_frames(held=True), -0.38, _HELD),
        ((_bar(slot) for slot in slots if is_told(slot)), 0.02, _TOLD),
        (lost, 0.02, _LOST),
    ):
        axes.broken_barh(_joined(bars), (lane + top, 0.36), facecolor=colour, zorder=3)


def _bar(slot: Slot) -> Bar:
    return slot.frames[0], slot.frames[1] - slot.frames[0]


def _joined(bars: Iterable[Bar]) -> list[Bar]:
    frames = (frame for first, count in bars for frame in range(first, first + count))
    runs = (list(run) for _, run in groupby(enumerate(frames), key=lambda pair: pair[1] - pair[0]))
    return [(run[0][1], len(run)) for run in runs]
