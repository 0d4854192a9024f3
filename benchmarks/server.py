"""The server on mini: what a job adds to a loaded runner, how soon a plan comes, and many clients with a kill.

python -m benchmarks.server [CLIENTS JOBS]
"""

import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import numpy as np

import h3run
from benchmarks.serving import IMAGE, Server

_SHORT = json.dumps({"preset": "forward", "num_frames": 22, "steps": 2})


def spread(seconds: list[float]) -> str:
    median, nearly_all, worst = 1000 * np.percentile(seconds, (50, 99, 100))
    return f"median {median:.0f} ms, 99% within {nearly_all:.0f}, worst {worst:.0f}"


def time_one_job(server: Server, folder: Path, trials: int = 7) -> None:
    runner, served, direct = h3run.Runner("mini", "cpu"), [], []
    for seed in range(trials + 1):
        started = time.perf_counter()
        server.wait_for(server.create(seed=seed).json()["id"])
        served.append(time.perf_counter() - started)
        timeline = {"preset": "forward", "prompt": "Lights.", "first_frame": IMAGE, "seed": seed}
        started = time.perf_counter()
        runner.generate(timeline, folder / f"{seed}.mp4", reuse=False)
        direct.append(time.perf_counter() - started)
    print(f"a job: {statistics.median(served[1:]):.2f} s; a loaded Runner: {statistics.median(direct[1:]):.2f} s")


def time_plans(server: Server) -> None:
    for seconds in (5, 60, 300):
        bars = [{"start": half / 2, "end": half / 2 + 0.7, "keys": "WJAK"[half % 4]} for half in range(2 * seconds - 1)]
        asked = {"unit": "seconds", "segments": bars}
        answers = [server.client.post("/v1/plan?lanes=true", json=asked).raise_for_status() for _ in range(20)]
        waits = [answer.elapsed.total_seconds() for answer in answers]
        print(f"the plan of {seconds} s, with two presses a second: {spread(waits)}")


def crowd(server: Server, clients: int, jobs: int) -> None:
    """Each client sends its jobs, and asks after them five times a second. The server is killed half way."""
    waits: list[float] = []

    def client(first: int) -> list[dict[str, Any]]:
        names = [server.create(seed=1000 + seed, timeline=_SHORT).json()["id"] for seed in range(first, jobs, clients)]
        ended: list[dict[str, Any]] = []
        while len(ended) < len(names):
            time.sleep(0.2)
            with suppress(httpx.TransportError):
                answer = server.client.get(f"/v1/videos/{names[len(ended)]}").raise_for_status()
                waits.append(answer.elapsed.total_seconds())
                ended += [answer.json()] if answer.json()["completed_at"] else []
        return ended

    earlier = len(list(server.out.glob("*.mp4")))
    with ThreadPoolExecutor(clients) as pool:
        results = pool.map(client, range(clients))
        while len(list(server.out.glob("*.mp4"))) < earlier + jobs // 2:
            time.sleep(0.05)
        finished = {path: path.stat().st_mtime_ns for path in server.out.glob("*.mp4")}
        for process in (*server.workers, server.process):
            process.kill()
        server.process.wait()
        server.start()
        made = [video for ended in results for video in ended if video["status"] == "completed"]
    twice = sum(path.stat().st_mtime_ns != written for path, written in finished.items())
    files = len(list(server.out.glob("*.mp4"))) - earlier
    print(
        f"{clients} clients: {len(made)} of {jobs} jobs made, in {files} files, {twice} twice. Status: {spread(waits)}"
    )


def main(clients: int = 20, jobs: int = 200) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        server = Server(Path(scratch))
        try:
            time_one_job(server, Path(scratch))
            time_plans(server)
            crowd(server, clients, jobs)
        finally:
            server.stop()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
