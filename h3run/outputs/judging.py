"""Verdicts for many videos: each judged once, in one of a process for each core, and then kept in the cache."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from h3run.caches import VERDICTS
from h3run.errors import InputError, RunError
from h3run.files import file_sha256, json_sha256
from h3run.progress import Progress
from h3run.record.record import Record
from h3run.resources import PACKAGE, shipped

Verdict = Literal["pass", "fail", "undecidable"]

_JUDGES_CODE = ("verdicts", "media", "record", "schedule")
_JUDGES_LIBRARIES = ("av", "cv2", "numpy")
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")


class Judgement(BaseModel, frozen=True):
    verdict: Verdict
    judged: float = Field(ge=0, le=1)


class Case(NamedTuple):
    """What a verdict is about. It has no path, so a video that was moved or copied is the same case."""

    video_sha256: str
    record_sha256: str

    @classmethod
    def of(cls, video: Path, record: Record) -> "Case":
        return cls(file_sha256(video), json_sha256(record.model_dump(mode="json")))


def judge_all(
    videos: Mapping[Case, Path], criteria: Mapping[str, Any], progress: Progress
) -> tuple[dict[Case, Judgement | InputError], int]:
    """Each case's judgement, or why it can have none; and how many of them were not in the cache."""
    judge_sha256 = _judge_sha256()  # anew for each call, since the workers read their code from the disk
    entries = {case: _entry_name(case, criteria, judge_sha256) for case in videos}
    found: dict[Case, Judgement | InputError] = {case: it for case in videos if (it := _cached(entries[case]))}
    if not (new := [case for case in videos if case not in found]):
        return found, 0
    idle: SimpleQueue[_Worker] = SimpleQueue()

    def judge(case: Case) -> Judgement | InputError:
        worker, video = idle.get(), videos[case]
        try:
            answer = json.loads(worker.ask(video, criteria))
        finally:
            idle.put(worker)
        if "error" in answer:
            return InputError(answer["error"])
        if file_sha256(video) != case.video_sha256:
            return InputError(f"{video} changed while it was being judged")
        judgement = Judgement(**answer)
        entry = judgement.model_dump_json().encode() + VERDICTS.mark
        VERDICTS.add(entries[case], len(entry), lambda path: path.write_bytes(entry))
        return judgement

    # The stack unwinds in this order: drop the waiting cases, kill the workers, join the threads, close the pipes.
    with ExitStack() as stack:
        workers = [stack.enter_context(_started_worker()) for _ in range(min(len(new), _cores()))]
        threads = stack.enter_context(ThreadPoolExecutor(len(workers)))
        for worker in workers:
            stack.callback(worker.kill)
            idle.put(worker)
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        progress("judge", 0, len(new))
        tasks = {threads.submit(judge, case): case for case in new}
        for done, task in enumerate(as_completed(tasks), 1):
            found[tasks[task]] = task.result()
            progress("judge", done, len(new))
    return found, len(new)


class _Worker(NamedTuple):
    ask: Callable[[Path, Mapping[str, Any]], bytes]
    kill: Callable[[], None]


@contextmanager
def _started_worker() -> Iterator[_Worker]:
    """Not by multiprocessing: its spawn would run the caller's script again, and its fork can hang beside torch."""
    command, pipe = [sys.executable, "-P", "-m", "h3run.verdicts.worker"], subprocess.PIPE
    environment = os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=errors, env=environment) as process,
    ):

        def ask(video: Path, criteria: Mapping[str, Any]) -> bytes:
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps([str(video), criteria]).encode() + b"\n")
            if answer := process.stdout.readline():
                return answer
            code = process.wait()
            errors.seek(0)
            cause = (
                errors.read().decode(errors="replace").strip().rpartition("\n")[2] if code > 0 else f"signal {-code}"
            )
            raise RunError(f"the process that was judging {video} ended ({cause}). The verdicts so far are kept")

        yield _Worker(ask, process.kill)


def _cores() -> int:
    import cv2

    return cv2.getNumberOfCPUs()  # unlike Python's counts, it heeds a container's quota as well as the affinity


def _entry_name(case: Case, criteria: Mapping[str, Any], judge_sha256: str) -> str:
    name = json_sha256([case, criteria, judge_sha256])
    return f"{name[:2]}/{name}"  # each write lists its folder, so none may grow large


def _cached(name: str) -> Judgement | None:
    with suppress(OSError, ValidationError):
        return Judgement.model_validate_json(VERDICTS.used(name).read_bytes().removesuffix(VERDICTS.mark))
    return None


def _judge_sha256() -> str:
    """Of the code, data and libraries that turn a video and its record into a verdict, default criteria included."""
    files = [path for folder in _JUDGES_CODE for path in sorted((PACKAGE / folder).rglob("*.py"))]
    files += sorted(shipped("configs").glob("*.toml"))
    return json_sha256([*map(file_sha256, files), *(import_module(name).__version__ for name in _JUDGES_LIBRARIES)])
