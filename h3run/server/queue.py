"""The jobs, in SQLite, which the server and its worker share. What is accepted here survives a kill."""

import errno
import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from json import dumps, loads
from pathlib import Path
from typing import Any, Literal

from h3run import limits
from h3run.caches import PASSES
from h3run.errors import InputError
from h3run.outputs.workspace import Workspace
from h3run.record.run_files import RunFiles
from h3run.server.disk import has_space, own_folder_in
from h3run.server.job_folder import JobFolder

Status = Literal["queued", "in_progress", "completed", "failed", "deleted"]

_MOST_DEATHS = 3  # of the worker, with no pass finished between them
_DIED = {
    "code": "worker_died",
    "message": f"the model's process died {_MOST_DEATHS} times on this job, as it does when RAM runs out",
}
# Each takes the queue from one format to the next. A job of format 1 knows its model only by name.
_UPGRADES = (
    """
    CREATE TABLE IF NOT EXISTS jobs (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, status TEXT, created_at INTEGER,
        completed_at INTEGER, facts TEXT, state TEXT DEFAULT '{}', error TEXT, deaths INTEGER DEFAULT 0,
        is_held INTEGER DEFAULT 0
    );
    CREATE INDEX IF NOT EXISTS by_status ON jobs (status, number);
    CREATE TABLE IF NOT EXISTS worker (state TEXT);
    """,
    """
    ALTER TABLE jobs ADD COLUMN model_id TEXT;
    UPDATE jobs SET model_id = 'name:' || json_extract(facts, '$.model');
    CREATE TABLE passes (name TEXT, job TEXT, PRIMARY KEY (name, job)) WITHOUT ROWID;
    """,
)
_WAITING = "status IN ('queued', 'in_progress')"
_LOADED = "SELECT value FROM worker, json_each(worker.state, '$.model_ids')"
_FOR_ANOTHER_MODEL = f"(EXISTS ({_LOADED}) AND model_id NOT IN ({_LOADED}))"
_ENTRIES = f"""
    SELECT id, status, created_at, completed_at, facts, state, error,
        CASE WHEN status = 'queued' AND NOT {_FOR_ANOTHER_MODEL} THEN (
            SELECT count(*) FROM jobs WHERE {_WAITING} AND number < own.number AND NOT {_FOR_ANOTHER_MODEL}
        ) END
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

    @property
    def is_for_another_model(self) -> bool:
        """Such a job has no place in the line."""
        return self.status == "queued" and self.jobs_ahead is None


class Queue:
    """Any thread may use it. A job `is_held` while the worker has it, even once it is deleted.

    The cache of passes is in `own_folder` too, so that no pass outlives the last job that has it.
    """

    def __init__(self, out: Path) -> None:
        self.out, self.own_folder, self._threads = out, own_folder_in(out), threading.local()
        self._scrubbing, self._needs_scrubbing = threading.Lock(), True
        try:
            [(stored,)] = self._run("PRAGMA user_version")
            if stored > len(_UPGRADES):
                raise InputError(f"the queue in {out} is a later h3run's: upgrade this one, or choose another `out`")
            if upgrades := "".join(_UPGRADES[stored:]):
                self._connection.executescript(
                    f"PRAGMA journal_mode = WAL; BEGIN; {upgrades} PRAGMA user_version = {len(_UPGRADES)}; COMMIT"
                )
        except (sqlite3.DatabaseError, OSError) as error:
            if not has_space(self.own_folder):
                raise InputError(f"the disk of {out} is full, or cannot be written to. Free some space") from None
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

    def add(self, job: str, facts: dict[str, Any], model_id: str) -> Entry:
        """Its folder is written already."""
        for path in self.folder(job).iterdir():
            with path.open("r+b") as written:
                os.fsync(written.fileno())
        added = self._run(
            "INSERT INTO jobs (id, status, created_at, facts, model_id) SELECT ?, 'queued', ?, ?, ? "
            f"WHERE (SELECT count(*) FROM jobs WHERE {_WAITING}) < ? RETURNING created_at",
            *(job, int(time.time()), dumps(facts), model_id, limits.WAITING_JOBS),
        )
        if not added:
            raise _full()
        return self.get(job) or Entry(job, "queued", added[0][0], None, facts, {}, None, 0)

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
        """If the worker has it, the worker removes whatever it writes before it notices."""
        change = "UPDATE jobs SET status = 'deleted', facts = NULL, error = NULL WHERE id = ?"
        try:
            self._run(change, job)
        except OSError:  # on a full disk, the job's own files make room for the change
            self._remove_files(job)
            self._run(change, job)
        self._remove_files(job)
        self._needs_scrubbing = True
        self.scrub()

    def scrub(self) -> None:
        """Rewrite the database without what deleted jobs left in its pages and its log. With no room, call it again.

        `secure_delete` would not do: it misses the copies that SQLite leaves when it moves rows between pages.
        """
        with self._scrubbing, suppress(OSError):
            if self._needs_scrubbing and has_space(self.own_folder, 2 * self._database.stat().st_size):
                self._needs_scrubbing, is_busy = False, True
                try:
                    self._run("DELETE FROM passes WHERE job IN (SELECT id FROM jobs WHERE status = 'deleted')")
                    self._run("VACUUM")
                    [(is_busy, _, _)] = self._run("PRAGMA wal_checkpoint(TRUNCATE)")
                finally:
                    if is_busy:
                        self._needs_scrubbing = True

    def open_for(self, model_ids: Sequence[str], state: dict[str, Any]) -> int:
        """The worker is ready, with a model that has these ids. Gives the number of jobs that are for another.

        The first id is its hash, and the jobs that know it by a weaker one learn that.
        """
        self.worker_state = state | {"is_ready": True, "model_ids": list(model_ids)}
        self._run(f"UPDATE jobs SET model_id = ? WHERE {_WAITING} AND model_id IN ({_LOADED})", model_ids[0])
        return self._run(f"SELECT count(*) FROM jobs WHERE {_WAITING} AND {_FOR_ANOTHER_MODEL}")[0][0]

    def take_next(self) -> Entry | None:
        """The first that is for the worker's model."""
        first = f"SELECT number FROM jobs WHERE status = 'queued' AND model_id IN ({_LOADED}) ORDER BY number LIMIT 1"
        if not self._run(first):
            return None
        taken = self._run(f"UPDATE jobs SET status = 'in_progress', is_held = 1 WHERE number = ({first}) RETURNING id")
        if taken and (entry := self.get(taken[0][0])) is None:
            self.finish(taken[0][0], None)
        return entry if taken else None

    def report(self, job: str, state: dict[str, Any]) -> bool:
        """False once it is no longer wanted."""
        change = "UPDATE jobs SET state = ? WHERE id = ? AND status = 'in_progress' RETURNING 1"
        return bool(self._run(change, dumps(state), job, is_durable=False))

    def claim_pass(self, job: str, name: str) -> None:
        """Keep a pass in the cache for as long as this job is."""
        self._run("INSERT OR IGNORE INTO passes VALUES (?, ?)", name, job, is_durable=False)

    def add_note(self, job: str, note: str) -> None:
        """Once, though a job that is made again after a restart gives it again."""
        is_new = "?1 NOT IN (SELECT value FROM json_each(facts, '$.notes'))"
        self._run(f"UPDATE jobs SET facts = json_insert(facts, '$.notes[#]', ?1) WHERE id = ?2 AND {is_new}", note, job)

    def forgive_deaths(self, job: str) -> None:
        self._run("UPDATE jobs SET deaths = 0 WHERE id = ?", job, is_durable=False)

    def finish(self, job: str, error: dict[str, str] | None) -> None:
        finished = self._run(
            "UPDATE jobs SET status = ?, error = ?, completed_at = ?, is_held = 0 "
            "WHERE id = ? AND status = 'in_progress' RETURNING 1",
            *("failed" if error else "completed", error and dumps(error), int(time.time()), job),
        )
        if not finished:
            self._remove_files(job)
            self._run("UPDATE jobs SET is_held = 0 WHERE id = ?", job)

    def take_back(self, has_died: bool) -> None:
        """With no worker running: queue again what the last one held, unless that is what keeps killing it."""
        ending = f"status = 'in_progress' AND deaths + ?1 >= {_MOST_DEATHS}"
        for job, status in self._run(
            f"UPDATE jobs SET is_held = 0, deaths = deaths + ?1, error = iif({ending}, ?2, NULL), "
            f"completed_at = iif({ending}, ?3, NULL), "
            f"status = CASE WHEN {ending} THEN 'failed' WHEN status = 'in_progress' THEN 'queued' ELSE status END "
            "WHERE is_held RETURNING id, status",
            *(has_died, dumps(_DIED), int(time.time())),
        ):
            if status == "deleted":
                self._remove_files(job)

    def tidy(self) -> None:
        """Before anything else runs: remove what a kill left of a job that was being added, finished or deleted."""
        known = dict(self._run("SELECT id, status FROM jobs"))
        for folder in self.own_folder.glob("video_*"):
            if known.get(folder.name) == "deleted":
                self._remove_files(folder.name)
            elif folder.name not in known:
                shutil.rmtree(folder, ignore_errors=True)
            elif known[folder.name] == "completed":
                JobFolder(folder).drop_working_files()

    @property
    def worker_state(self) -> dict[str, Any]:
        return next((loads(state) for (state,) in self._run("SELECT state FROM worker")), {})

    @worker_state.setter
    def worker_state(self, state: dict[str, Any]) -> None:
        self._run("INSERT OR REPLACE INTO worker (rowid, state) VALUES (1, ?)", dumps(state), is_durable=False)

    def _remove_files(self, job: str) -> None:
        files = self.files(job)
        for path in (files.video, files.record, *files.images.values(), files.failure_beside_a_video):
            path.unlink(missing_ok=True)
        Workspace(files).discard()
        claimed = "SELECT name FROM passes JOIN jobs ON id = job WHERE status != 'deleted' AND id != ?"
        needed = {name for (name,) in self._run(claimed, job)}
        for cache in self.own_folder.glob(f"{PASSES.name}-*"):
            for path in cache.glob("*.safetensors"):
                if path.name not in needed:
                    path.unlink(missing_ok=True)
            for scratch in cache.glob(".*/"):  # a killed worker may have been writing one of the job's passes
                shutil.rmtree(scratch, ignore_errors=True)
        shutil.rmtree(self.folder(job), ignore_errors=True)

    def _entries(self, condition: str, *values: object) -> list[Entry]:
        return [
            Entry(job, status, created, completed, loads(facts), loads(state), loads(error or "null"), ahead)
            for job, status, created, completed, facts, state, error, ahead in self._run(_ENTRIES + condition, *values)
        ]

    def _run(self, statement: str, *values: object, is_durable: bool = True) -> list[Any]:
        """Each statement is a transaction. One that is durable survives a power cut too, and waits for the disk.

        A failure of the disk is an OSError, as it is for any other file.
        """
        try:
            self._connection.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'NORMAL'}")
            return self._connection.execute(statement, values).fetchall()
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")):
                raise
            is_full = error.sqlite_errorname == "SQLITE_FULL" or not has_space(self.own_folder)
            raise OSError(errno.ENOSPC if is_full else errno.EIO, f"the queue cannot be written: {error}") from None

    @property
    def _database(self) -> Path:
        return self.own_folder / "queue.sqlite"

    @property
    def _connection(self) -> sqlite3.Connection:
        if not hasattr(self._threads, "connection"):
            connection = sqlite3.connect(self._database, 60, isolation_level=None)
            connection.execute("PRAGMA temp_store = MEMORY")  # or VACUUM copies every prompt to /tmp
            self._threads.connection = connection
        return self._threads.connection


def _full() -> QueueFull:
    return QueueFull(f"{limits.WAITING_JOBS} jobs are waiting, which is the limit. Try again when some have finished")
