"""The GPU's tests, and every figure that docs/speed.md has a target for. It prints a table for a bug report.

    benchmarks/gpu.sh FOLDER [NAME...]

With no names it runs the main jobs in order, and ends within 8 minutes however far it has come. Named jobs have no
time limit. Each leaves its output in FOLDER, and the table shows all that is there, from earlier calls too.
"""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from h3run.cli.output import table

ROOT = Path(__file__).parent.parent
SECONDS_IN_ALL = 470
_LEAST_SECONDS_TO_START = 20


@dataclass(frozen=True)
class Job:
    arguments: Sequence[str]
    seconds: float | None = None  # the most that it may take of the 8 minutes. With none, it runs only by name
    environment: dict[str, str] = field(default_factory=dict)


def _bench(flags: str) -> list[str]:
    return ["-m", "h3run", "bench", "--json", *flags.split()]


def _gpu_tests() -> list[str]:
    """Only the files that have any, since the rest need av and OpenCV. Most of their time goes to compiling."""
    files = [
        path
        for path in sorted(ROOT.glob("tests/test_*.py"))
        if re.search(r"mark\.gpu|DEVICES", path.read_text("utf-8"))
    ]
    at_once = ["--numprocesses", "4"] if find_spec("xdist") else []
    return ["-m", "pytest", "-m", "gpu", "-q", "-p", "no:cacheprovider", *at_once, *map(str, files)]


_QUICK = "--methods exact --steps 4"
JOBS = {
    "tests": Job(_gpu_tests(), 150),
    "headline": Job(_bench("--methods baseline,exact --steps 6"), 200),
    "fast": Job(_bench("--methods fast"), 130),  # its steps are fp8's
    "warm": Job(_bench(_QUICK), 70),
    "22-gib": Job(_bench(f"{_QUICK} --memory-cap 22"), 90),
    "torch-alone": Job(_bench(_QUICK), 90, {"H3RUN_DISABLE": "fa3"}),
    "shares": Job(_bench(f"{_QUICK} --share-of 2,4,8")),
    "turbo": Job(_bench("--methods fp8 --lora turbo"), 90),
    "compact": Job(_bench(f"{_QUICK} --model compact"), 90),
    "compact-14-gib": Job(_bench(f"{_QUICK} --model compact --memory-cap 14"), 90, {"H3RUN_RAM_GIB": "24"}),
    "int8": Job(_bench("--methods exact,int8 --steps 4")),
    "int8-without-sage": Job(_bench("--methods int8 --steps 4"), None, {"H3RUN_DISABLE": "sage"}),
    "whole-clips": Job(_bench("--methods exact,fp8,fast")),
    "44-gib": Job(_bench(f"{_QUICK} --memory-cap 44")),
    "from-files": Job(_bench(f"{_QUICK} --memory-cap 22"), None, {"H3RUN_RAM_GIB": "16"}),
    "22-frames": Job(_bench("--methods baseline,exact --steps 4 --num-frames 22")),
    "243-frames": Job(_bench(f"{_QUICK} --num-frames 243")),
    "1344x768": Job(_bench(f"{_QUICK} --width 1344 --height 768")),
    "guidance": Job(_bench(f"{_QUICK} --cfg-scale 3")),
    "long-prompt": Job(_bench(f"{_QUICK} --prompt-tokens 1000")),
    "varied-clauses": Job(_bench(f"{_QUICK} --varied-clauses")),
}


class Results:
    """What the jobs left in a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def printed(self, job: str) -> Any:
        return json.loads((self._folder / f"{job}.out").read_text())

    def step(self, job: str, method: str = "exact") -> float:
        return self.printed(job)["methods"][method]["step_seconds"]

    def exact(self, job: str, figure: str) -> float:
        return self.printed(job)["methods"]["exact"][figure]

    def stages(self, job: str, method: str, *stages: str) -> float:
        return sum(self.printed(job)["methods"][method]["seconds"][stage] for stage in stages)

    def ending(self, job: str) -> str:
        path = self._folder / f"{job}.end"
        return path.read_text() if path.exists() else "not run"


@dataclass(frozen=True)
class Target:
    name: str
    job: str
    most: float
    unit: str
    measure: Callable[[Results], float]


_CLIP = ("denoise", "decode", "decode_audio")
_SET_UP = ("load", "condition", "probe")
TARGETS = [
    Target("exact step", "headline", 1.52, "s", lambda it: it.step("headline")),
    Target(
        "  share of upstream's",
        "headline",
        62.5,
        "%",
        lambda it: 100 * it.step("headline") / it.step("headline", "baseline"),
    ),
    Target("  velocity off upstream's", "headline", 4, "%", lambda it: 100 * it.exact("headline", "velocity_error")),
    Target("  with torch alone", "torch-alone", 1.62, "s", lambda it: it.step("torch-alone")),
    Target("  slower in 22 GiB", "22-gib", 15, "%", lambda it: 100 * (it.step("22-gib") / it.step("headline") - 1)),
    Target("fp8 step", "fast", 1.10, "s", lambda it: it.step("fast", "fast")),
    Target("fast clip, decoded", "fast", 28, "s", lambda it: it.stages("fast", "fast", *_CLIP)),
    Target("fp8 turbo clip, decoded", "turbo", 11, "s", lambda it: it.stages("turbo", "fp8", *_CLIP)),
    Target(
        "compact, slower in 14 GiB",
        "compact-14-gib",
        15,
        "%",
        lambda it: 100 * (it.step("compact-14-gib") / it.step("compact") - 1),
    ),
    Target("decoding", "headline", 1.7, "s", lambda it: it.stages("headline", "exact", "decode")),
    Target("a new timeline", "headline", 0.3, "s", lambda it: it.stages("headline", "exact", *_SET_UP)),
    Target("first step's extra", "warm", 4, "s", lambda it: it.exact("warm", "first_step_seconds") - it.step("warm")),
    Target("GPU memory needed", "headline", 46, "GiB", lambda it: it.exact("headline", "needed_gpu_bytes") / 2**30),
]


def run(name: str, folder: Path, seconds: float | None) -> None:
    job, started = JOBS[name], time.monotonic()
    with (folder / f"{name}.out").open("w") as out, (folder / f"{name}.log").open("w") as log:
        process = psutil.Popen(
            [sys.executable, *job.arguments], stdout=out, stderr=log, env=os.environ | job.environment
        )
        try:
            ending = "ran" if process.wait(seconds) == 0 else f"failed: see {name}.out and {name}.log"
        except psutil.TimeoutExpired:
            ending = f"out of time: run {name} by name"
            for each in (*process.children(recursive=True), process):
                with suppress(psutil.Error):
                    each.kill()
            process.wait()
    (folder / f"{name}.end").write_text(ending)
    print(f"{name}: {ending} ({time.monotonic() - started:.0f} s)", file=sys.stderr, flush=True)


def summary(folder: Path) -> list[str]:
    results = Results(folder)
    tests = (folder / "tests.out").read_text().splitlines() if (folder / "tests.out").exists() else []
    passed = results.ending("tests") == "ran" and " passed" in tests[-1]  # with no card, all are skipped
    rows = [["", "target", "measured", ""], ["GPU tests", "pass", "", "met" if passed else "missed"]]
    for target in TARGETS:
        try:
            value = target.measure(results)
            outcome = [f"{value:.3g} {target.unit}", "met" if value <= target.most else "missed"]
        except (OSError, ValueError, KeyError, TypeError):
            ending = results.ending(target.job)
            outcome = ["-", "not measured" if ending == "ran" else ending]
        rows.append([target.name, f"≤ {target.most:g} {target.unit}", *outcome])

    notes = [f"tests {results.ending('tests')}", *tests[-1:]]
    machine = "no benchmark finished"
    for name in JOBS:
        with suppress(OSError, ValueError):
            printed = results.printed(name)
            size = "full-size" if printed["full_size"] else "SMALL, so no target applies to this"
            machine = f"{printed['device']}, torch {printed['torch']}; the model is {size}"
            for method, it in printed["methods"].items():
                forms = [form for form in (it["kernels"] or {"": it["kernel"]}).values() if form != "off"]
                notes.append(f"{name}, {method}: {it['step_seconds']:.3g} s a step; {' '.join(forms)}")
            notes += [f"{name}, {method}: {why}" for method, why in (printed["skipped"] | printed["failed"]).items()]
    return [f"{machine}. The targets are for an H100.", "", *table(rows), "", *notes]


def main(folder: str = "", *names: str) -> None:
    if not folder or not set(names) <= JOBS.keys():
        sys.exit(f"{__doc__}\nThe jobs are: {', '.join(JOBS)}")
    (out := Path(folder)).mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + SECONDS_IN_ALL
    for name in names:
        run(name, out, None)
    for name, job in JOBS.items():
        if not names and job.seconds and (left := deadline - time.monotonic()) > _LEAST_SECONDS_TO_START:
            run(name, out, min(job.seconds, left))
    text = "\n".join(summary(out))
    (out / "summary.txt").write_text(text + "\n", encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
