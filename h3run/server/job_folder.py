"""A job's own files: its inputs until it is finished, and what the studio shows of it."""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from h3run.record.run_files import RunFiles
from h3run.runner.shot import Shot, new_shot
from h3run.runner.take import take
from h3run.schedule.timeline import Defaults


def publish(path: Path, content: bytes) -> None:
    """Whole, but with no wait for the disk and no failure, for a file that a job can do without. Makes no folder."""
    with suppress(OSError):
        path.with_suffix(".part").write_bytes(content)
        path.with_suffix(".part").replace(path)


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def lanes(self) -> Path:
        return self.path / "lanes.json"

    @property
    def sketch(self) -> Path:
        return self.path / "sketch.png"

    @property
    def thumbnail(self) -> Path:
        return self.path / "thumbnail.jpg"

    @property
    def evaluation(self) -> Path:
        """Not `evaluation.json`, in which an earlier release may have passed a video that it had hardly judged."""
        return self.path / "verdicts.json"

    @property
    def cache(self) -> Path:
        """For the embeddings of clauses that its user wrote."""
        return self.path / "cache"

    def finished_pass(self, index: int) -> Path:
        return self.path / f"pass-{index}.mp4"

    def write_shot(self, shot: Shot) -> None:
        self._write(shot, {"timeline": shot.timeline.without_images()})

    def write_take(self, shot: Shot, parent: RunFiles, asked: dict[str, Any]) -> None:
        """With its own copy of the parent, which may be deleted meanwhile."""
        self._write(shot, asked)
        shutil.copyfile(parent.video, self._parent.video)
        shutil.copyfile(parent.record, self._parent.record)

    def read_shot(self, defaults: Defaults, has_turbo: bool) -> Shot:
        asked = json.loads(self._asked.read_bytes())
        images = {name: path for name, path in self._images.items() if path.exists()}
        if "at" in asked:
            overrides = asked["overrides"] | {"last_frame": images.get("last_frame")}
            shot = take(self._parent.video, asked["at"], asked["timeline"], defaults, has_turbo, **overrides)
        else:
            shot = new_shot(asked["timeline"], defaults, False, **images)
        model = {} if asked.get("allow_different_weights") else shot.model
        return replace(shot, model=model, attempts=asked.get("attempts", 1))

    def drop_working_files(self) -> None:
        """Once the video and its record say it all."""
        inputs = self._asked, *self._images.values(), self._parent.video, self._parent.record
        for path in (*inputs, self.sketch, *self.path.glob("pass-*.mp4")):
            path.unlink(missing_ok=True)
        shutil.rmtree(self.cache, ignore_errors=True)

    def _write(self, shot: Shot, asked: dict[str, Any]) -> None:
        self._asked.write_text(json.dumps(asked | {"attempts": shot.attempts}), encoding="utf-8")
        for name, image in shot.images.items():
            image.save(self._images[name], compress_level=1)

    @property
    def _asked(self) -> Path:
        return self.path / "asked.json"

    @property
    def _images(self) -> dict[str, Path]:
        return {"first_frame": self.path / "first-frame.png", "last_frame": self.path / "last-frame.png"}

    @property
    def _parent(self) -> RunFiles:
        return RunFiles(self.path / "parent.mp4")
