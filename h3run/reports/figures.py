"""An experiment's figures, each an SVG file to print. Their text stays text, so that it can be edited."""

import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from h3run.experiment.intervals import Estimate
from h3run.experiment.results import ArmResult, Results
from h3run.files import whole_file
from h3run.schedule.grid import FPS
from h3run.schedule.plan import Plan

_WIDTH = 5.5  # inches: the text of a one-column paper
_LEAST_AXES_WIDTH, _LETTER_WIDTH = 3, 0.07
_BLUE, _GREY = "#1f6fd0", "#aab3bf"
_TURNS = {"pan left": _BLUE, "tilt up": "#c96a00"}
_TRAVELS = {"move left": "#0f9a94", "move forward": "#7a5cc4"}
_STYLE = {
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "h3run",  # with no date, the same results give the same bytes
    "text.parse_math": False,
}


def write_figures(folder: Path, results: Results, plans: Mapping[str, Plan]) -> None:
    """`plans` has the plan that each arm is judged by."""
    with matplotlib.style.context(["default", _STYLE]):
        for name, figure in _figures(results, plans):
            if results.model_notice:  # a figure travels without its report
                figure.supxlabel(textwrap.fill(results.model_notice, 110), fontsize=6, color="#5f6b7a")
            with whole_file(folder / f"{name}.svg") as scratch:
                figure.savefig(scratch, format="svg", metadata={"Date": None})


def _figures(results: Results, plans: Mapping[str, Plan]) -> Iterator[tuple[str, Figure]]:
    rates = {it.arm.name: it.pass_rate for it in results.arms}
    runs = len(results.arms[0].runs)
    yield "pass-rates", _intervals(rates, f"Pass rates, with 95% intervals; runs: {runs}", "runs that pass (%)", 0)
    differences = {f"{it.arm.name} − {it.against}": it.comparison.pass_rate for it in results.arms if it.comparison}
    if differences:
        title = f"Paired differences, with 95% intervals; pairs: {runs}"
        yield "pass-rate-differences", _intervals(differences, title, "difference in pass rate (points)", -100)
    for it in results.arms:
        yield f"motion-{it.arm.name}", _motion(it, plans[it.arm.name])
        if it.against:
            yield f"pixel-difference-{it.arm.name}", _pixel_difference(it, plans[it.arm.name])


def _figure(height: float, title: str, left: float = 0.75, right: float = 0.15) -> Figure:
    """In inches. The margins are given, since a layout engine would draw every figure twice."""
    width = max(_WIDTH, left + _LEAST_AXES_WIDTH + right, len(title) * _LETTER_WIDTH)
    figure = Figure(figsize=(width, height))
    figure.subplots_adjust(left / width, 0.65 / height, 1 - right / width, 1 - 0.3 / height)
    figure.suptitle(title, y=1 - 0.08 / height, fontsize="medium")
    return figure


def _intervals(estimates: Mapping[str, Estimate], title: str, label: str, least: int) -> Figure:
    rows = range(len(estimates))
    figure = _figure(1 + 0.25 * len(rows), title, left=0.25 + _LETTER_WIDTH * max(map(len, estimates)))
    values, lows, highs = 100 * np.array([(it.value, it.low, it.high) for it in estimates.values()]).T
    axes = figure.subplots()
    axes.axvline(0, color=_GREY, linewidth=0.6)
    axes.hlines(rows, lows, highs, color=_BLUE)
    axes.plot(values, rows, "o", color=_BLUE, markersize=4)
    axes.set_yticks(rows, list(estimates))
    axes.set(xlim=(least - 3, 103), ylim=(len(rows) - 0.5, -0.5), xlabel=label)
    return figure


def _motion(arm: ArmResult, plan: Plan) -> Figure:
    speeds = np.array([run.evaluation.slot_motion for run in arm.runs if run.evaluation])  # [runs, slots, axes]
    figure = _figure(3.5, f"{arm.arm.name}: the camera's motion, as the mean and range; runs: {len(speeds)}", right=1.3)
    turns, travels = figure.subplots(2, sharex=True)
    if speeds.size:
        for axes, colours, values in (
            (turns, _TURNS, np.degrees(speeds[..., :2])),
            (travels, _TRAVELS, speeds[..., 2:] * 100),
        ):
            for column, (name, colour) in enumerate(colours.items()):
                _by_slot(axes, plan, values[..., column], colour, name)
            for stretch in arm.stretches[1:]:
                axes.axvline(stretch.frames[0] / FPS, color=_GREY, linewidth=0.6, linestyle="dashed")
            # At least ±10, so that a still camera's noise does not fill the panel.
            axes.set_ylim(np.array([-1.05, 1.05]) * max(np.abs(values).max(), 10))
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    turns.set_ylabel("turn (°/s)")
    travels.set(ylabel="travel (% of the\nscenery's distance/s)", xlabel="time (s)")
    return figure


def _pixel_difference(arm: ArmResult, plan: Plan) -> Figure:
    errors = np.array([run.difference.slot_error for run in arm.runs if run.difference])  # [runs, slots]
    figure = _figure(2.2, f"{arm.arm.name} against {arm.against}, as the mean and range; pairs: {len(errors)}")
    axes = figure.subplots()
    if errors.size:
        _by_slot(axes, plan, errors, _BLUE)
    axes.set(ylabel="RMS difference\n(levels of 255)", xlabel="time (s)", ylim=(0, None))
    return figure


def _by_slot(axes: Axes, plan: Plan, values: np.ndarray, colour: str, label: str = "") -> None:
    """`values` is [runs, slots]."""
    edges = np.array([*(slot.frames[0] for slot in plan.shown_slots()), plan.num_frames]) / FPS
    axes.stairs(values.max(0), edges, baseline=values.min(0), fill=True, color=colour, alpha=0.25, linewidth=0)
    axes.stairs(values.mean(0), edges, baseline=None, color=colour, label=label)
    axes.set_xlim(0, edges[-1])
