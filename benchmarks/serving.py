"""A running `h3run serve`, for tests and benchmarks."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import psutil

TOKEN = "a-token-for-tests"
IMAGE = Path(__file__).parent.parent / "examples/lights.png"


class Server:
    def __init__(self, folder: Path, *flags: str) -> None:
        self.out, self.log, self._flags, self.port = folder / "videos", folder / "server.log", flags, 0
        self._settings = os.environ | {"H3RUN_TOKEN": TOKEN, "H3RUN_CACHE": str(folder / "cache")}
        self.start()
        headers = {"Authorization": f"Bearer {TOKEN}"}
        self.client = httpx.Client(
            base_url=f"http://127.0.0.1:{self.port}", headers=headers, timeout=60, trust_env=False
        )

    def start(self) -> None:
        """On the same port as before."""
        line = [sys.executable, "-m", "h3run", "serve", "--model", "mini", "--device", "cpu", *self._flags]
        line += ["--out", str(self.out), "--port", str(self.port)]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=log, text=True, env=self._settings)
        assert self.process.stdout
        with self.process.stdout as printed:
            self.address = printed.readline().strip()
        self.port = httpx.URL(self.address).port or 0

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait(20)

    @property
    def workers(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children(recursive=True)

    def create(self, **fields: object) -> httpx.Response:
        form = {name: str(value) for name, value in ({"prompt": "Lights."} | fields).items()}
        return self.client.post("/v1/videos", data=form, files={"input_reference": IMAGE.read_bytes()})

    def wait_for(self, video: str, passes_done: int | None = None) -> dict[str, Any]:
        """Until it has ended, or has so many passes."""
        deadline = time.monotonic() + 600
        while time.monotonic() < deadline and self.process.poll() is None:
            with suppress(httpx.TransportError):
                found = self.client.get(f"/v1/videos/{video}").raise_for_status().json()
                if found["status"] in ("completed", "failed") or found["passes_done"] >= (passes_done or sys.maxsize):
                    return found
            time.sleep(0.01)
        raise TimeoutError(self.log.read_text())
