"""The jobs, in SQLite, which the server and its worker share. What is accepted here survives a kill."""

import json
import os
import shutil
import sqlite3
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from h3run import limits
from h3run.errors import InputError
from h3run.record.outputs import RunFiles
from h3run.record.workspace import Workspace

Status = Literal["queued", "in_progress", "completed", "failed", "deleted"]

_FORMAT = 1
_MOST_DEATHS = 3  # of the worker, with no pass finished between them
_TABLES = f"""
    CREATE TABLE IF NOT EXISTS jobs (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, status TEXT, created_at INTEGER,
        completed_at INTEGER, facts TEXT, state TEXT DEFAULT '{{}}', error TEXT, deaths INTEGER DEFAULT 0,
        is_held INTEGER DEFAULT 0
    );
    CREATE INDEX IF NOT EXISTS by_status ON jobs (status, number);
    CREATE TABLE IF NOT EXISTS worker (state TEXT);
    PRAGMA user_version = {_FORMAT};
"""
_WAITING = "status IN ('queued', 'in_progress')"
_ENTRIES = f"""
    SELECT id, status, created_at, completed_at, facts, state, error,
        CASE status WHEN 'queued' THEN (SELECT count(*) FROM jobs WHERE {_WAITING} AND number < own.number) END
    FROM jobs AS own WHERE status != 'deleted'
"""


class QueueFull(InputError):
    pass


@dataclass(frozen=True)
class Entry:
    id: str
    status: Status
    created_at: int
    completed_at: int | None
    facts: dict[str, Any]  # known when it was queued
    state: dict[str, Any]  # how far it has come
    error: dict[str, str] | None
    jobs_ahead: int | None


class Queue:
    """Any thread may use it. A job `is_held` while the worker has it, even once it is deleted."""

    def __init__(self, out: Path) -> None:
        self.out, self.own_folder, self._threads = out, out / ".server", threading.local()
        self.own_folder.mkdir(parents=True, exist_ok=True)
        try:
            if self._run("PRAGMA user_version")[0][0] > _FORMAT:
                raise InputError(f"the queue in {out} is a later h3run's: upgrade this one, or choose another `out`")
            self._connection.executescript(f"PRAGMA journal_mode = WAL; {_TABLES}")
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"the queue in {out} cannot be opened ({error}). Move it, or choose another `out`"
            ) from None

    def files(self, job: str) -> RunFiles:
        return RunFiles(self.out / f"{job}.mp4")

    def folder(self, job: str) -> Path:
        """For its inputs, and what the studio shows of it."""
        return self.own_folder / job

    def require_room(self) -> None:
        if self._run(f"SELECT count(*) FROM jobs WHERE {_WAITING}")[0][0] >= limits.WAITING_JOBS:
            raise _full()

    def add(self, job: str, facts: dict[str, Any]) -> Entry:
        """Its folder is written already."""
        for path in self.folder(job).iterdir():
            with path.open("r+b") as written:
                os.fsync(written.fileno())
        added = self._run(
            "INSERT INTO jobs (id, status, created_at, facts) SELECT ?, 'queued', ?, ? "
            f"WHERE (SELECT count(*) FROM jobs WHERE {_WAITING}) < ? RETURNING created_at",
            *(job, int(time.time()), json.dumps(facts), limits.WAITING_JOBS),
        )
        if not added:
            raise _full()
        return self.get(job) or Entry(job, "queued", added[0][0], None, facts, {}, None, None)

    def get(self, job: str) -> Entry | None:
        return next(iter(self._entries("AND id = ?", job)), None)

    def page(self, after: str | None, limit: int, newest_first: bool) -> list[Entry]:
        """`after` may have been deleted, as by a client that deletes each page before it asks for the next."""
        beyond, order = ("<", "DESC") if newest_first else (">", "ASC")
        if after is None:
            return self._entries(f"ORDER BY number {order} LIMIT ?", limit)
        if not (last := self._run("SELECT number FROM jobs WHERE id = ?", after)):
            raise InputError(f"after: there is no video {after!r:.60}")
        return self._entries(f"AND number {beyond} ? ORDER BY number {order} LIMIT ?", last[0][0], limit)

    def delete(self, job: str) -> None:
        """If the worker has it, the worker removes its files."""
        [(is_held,)] = self._run(
            "UPDATE jobs SET status = 'deleted', facts = NULL, error = NULL WHERE id = ? RETURNING is_held", job
        )
        if not is_held:
            self._remove_files(job)

    def take_next(self) -> Entry | None:
        if not self._run("SELECT 1 FROM jobs WHERE status = 'queued' LIMIT 1"):
            return None
        taken = self._run(
            "UPDATE jobs SET status = 'in_progress', is_held = 1 "
            "WHERE number = (SELECT min(number) FROM jobs WHERE status = 'queued') RETURNING id"
        )
        if taken and (entry := self.get(taken[0][0])) is None:
            self.finish(taken[0][0], None)
        return entry if taken else None

    def report(self, job: str, state: dict[str, Any]) -> bool:
        """False once it is no longer wanted."""
        change = "UPDATE jobs SET state = ? WHERE id = ? AND status = 'in_progress' RETURNING 1"
        return bool(self._run(change, json.dumps(state), job, is_durable=False))

    def forgive_deaths(self, job: str) -> None:
        self._run("UPDATE jobs SET deaths = 0 WHERE id = ?", job, is_durable=False)

    def finish(self, job: str, error: dict[str, str] | None) -> None:
        finished = self._run(
            "UPDATE jobs SET status = ?, error = ?, completed_at = ?, is_held = 0 "
            "WHERE id = ? AND status = 'in_progress' RETURNING 1",
            *("failed" if error else "completed", error and json.dumps(error), int(time.time()), job),
        )
        if not finished:
            self._remove_files(job)
            self._run("UPDATE jobs SET is_held = 0 WHERE id = ?", job)

    def take_back(self, has_died: bool) -> None:
        """With no worker running: queue again what the last one held, unless that is what keeps killing it."""
        for job, status, deaths in self._run(
            "UPDATE jobs SET deaths = deaths + ? WHERE is_held RETURNING id, status, deaths", has_died
        ):
            if status == "in_progress" and deaths < _MOST_DEATHS:
                self._run("UPDATE jobs SET status = 'queued', is_held = 0 WHERE id = ? AND status = ?", job, status)
            else:
                message = f"the model's process died {deaths} times on this job, as it does when RAM runs out"
                self.finish(job, {"code": "worker_died", "message": message})

    def tidy(self) -> None:
        """Before anything else runs: remove what a kill left of a job that was being added or deleted."""
        known = dict(self._run("SELECT id, status FROM jobs"))
        for folder in self.own_folder.glob("video_*"):
            if known.get(folder.name) == "deleted":
                self._remove_files(folder.name)
            elif folder.name not in known:
                shutil.rmtree(folder, ignore_errors=True)

    @property
    def worker_state(self) -> dict[str, Any]:
        return next((json.loads(state) for (state,) in self._run("SELECT state FROM worker")), {})

    @worker_state.setter
    def worker_state(self, state: dict[str, Any]) -> None:
        self._run("INSERT OR REPLACE INTO worker (rowid, state) VALUES (1, ?)", json.dumps(state), is_durable=False)

    def _remove_files(self, job: str) -> None:
        files = self.files(job)
        for path in (files.video, files.record, files.first_frame, files.failure_beside_a_video):
            path.unlink(missing_ok=True)
        Workspace(files).discard()
        shutil.rmtree(self.folder(job), ignore_errors=True)

    def _entries(self, condition: str, *values: object) -> list[Entry]:
        return [
            Entry(
                job,
                status,
                created,
                completed,
                json.loads(facts),
                json.loads(state),
                json.loads(error or "null"),
                ahead,
            )
            for job, status, created, completed, facts, state, error, ahead in self._run(_ENTRIES + condition, *values)
        ]

    def _run(self, statement: str, *values: object, is_durable: bool = True) -> list[Any]:
        """Each statement is a transaction. One that is durable survives a power cut too, and waits for the disk."""
        self._connection.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'NORMAL'}")
        return self._connection.execute(statement, values).fetchall()

    @property
    def _connection(self) -> sqlite3.Connection:
        if not hasattr(self._threads, "connection"):
            self._threads.connection = sqlite3.connect(self.own_folder / "queue.sqlite", 60, isolation_level=None)
        return self._threads.connection


def _full() -> QueueFull:
    return QueueFull(f"{limits.WAITING_JOBS} jobs are waiting, which is the limit. Try again when some have finished")
