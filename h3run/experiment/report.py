"""An experiment's report: one HTML page that needs no network."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path

from PIL import Image

from h3run.experiment.pages import slots_for_page, write_page
from h3run.experiment.results import Results
from h3run.record.outputs import record_in
from h3run.schedule.plan import Plan

_MOST_EMBEDDED_BYTES = 50 * 10**6  # past this the page links to the videos beside it
_LEAST_FLOW_SCALE = 0.05


def write_report(path: Path, results: Results, plans: Mapping[str, Plan], first_frame: Image.Image) -> None:
    """`plans` has, for each arm, the plan that it was judged by."""
    folder, runs = path.parent, [run for arm in results.arms for run in arm.runs]
    embedded = sum((folder / run.video).stat().st_size for run in runs if run.video) <= _MOST_EMBEDDED_BYTES
    picture = io.BytesIO()
    first_frame.save(picture, "JPEG", quality=90)

    speeds = [abs(speed) for run in runs if run.evaluation for slot in run.evaluation.slot_flow for speed in slot]
    errors = [error for run in runs if run.difference for error in run.difference.slot_error]
    write_page(
        path,
        "report.html",
        title=results.definition.title,
        results=results,
        slots={arm: slots_for_page(plan) for arm, plan in plans.items()},
        frames=next(iter(plans.values())).num_frames,
        first_frame=_data_url("image/jpeg", picture.getvalue()),
        embedded=embedded,
        video_url=lambda name: _data_url("video/mp4", (folder / name).read_bytes()) if embedded else name,
        record_text=lambda name: _record_text(folder / name),
        flow_scale=max([_LEAST_FLOW_SCALE, *speeds]),
        error_scale=max([1.0, *errors]),
    )


def _record_text(path: Path) -> str:
    record = record_in(path)
    return record.without_paths().model_dump_json(indent=1) if record else ""


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
