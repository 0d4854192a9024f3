"""Run the H3-World video world model from a keyboard timeline."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from h3run.errors import Busy, Cancelled, H3RunError, InputError, RunError
from h3run.gym_registration import register_when_imported
from h3run.schedule.plan import Plan
from h3run.schedule.planner import plan
from h3run.schedule.reading import load_timeline
from h3run.schedule.timeline import Segment, Timeline

if TYPE_CHECKING:
    from h3run.outputs.destination import Run
    from h3run.outputs.index import index
    from h3run.record.verify import verify
    from h3run.runner.episode import Episode
    from h3run.runner.runner import Runner
    from h3run.runner.video import Video
    from h3run.verdicts.evaluate import evaluate

__all__ = [
    "Busy",
    "Cancelled",
    "Episode",
    "H3RunError",
    "InputError",
    "Plan",
    "Run",
    "RunError",
    "Runner",
    "Segment",
    "Timeline",
    "Video",
    "evaluate",
    "index",
    "load_timeline",
    "plan",
    "verify",
]

# Imported on first use, so that planning pays for neither torch nor OpenCV.
_LAZY = {
    "Episode": "runner.episode",
    "Run": "outputs.destination",
    "Runner": "runner.runner",
    "Video": "runner.video",
    "evaluate": "verdicts.evaluate",
    "index": "outputs.index",
    "verify": "record.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'h3run' has no attribute {name!r}")
    return getattr(import_module(f"h3run.{_LAZY[name]}"), name)


register_when_imported()
