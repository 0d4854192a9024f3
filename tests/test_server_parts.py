"""The server's queue, guard, supervisor and worker in this process, where a fault can be put in their way."""

import errno
import importlib
import itertools
import json
import random
import re
import shutil
import sqlite3
import sys
import time
from contextlib import closing, contextmanager, suppress
from threading import Event, Thread
from types import SimpleNamespace

import psutil
import pytest
from starlette.testclient import TestClient
from support import CASES, ON_MINI, TINY, fail_on_call, segments

import h3run
from h3run import caches, limits
from h3run.errors import Cancelled
from h3run.progress import silent
from h3run.runner.store import PassStore
from h3run.server import app, disk, worker
from h3run.server.guard import Guard
from h3run.server.model_info import ModelInfo
from h3run.server.queue import Queue, QueueFull
from h3run.server.supervisor import Supervisor

TOKEN = "a-token"
OPTIONS = {"model": str(TINY), "device": "cpu"}
SHORT = {"slots": ["W"] * 7, "width": 64, "height": 32, "steps": 2}
THREE_PASSES = segments((0, 12, "W"), width=32, height=32, steps=1)


@pytest.fixture
def queue(tmp_path, monkeypatch):
    monkeypatch.setattr(h3run.Runner, "load", lambda _: None)  # for 832×480, which takes ten times as long as a job
    return Queue(tmp_path / "out")


def client_of(queue, options=OPTIONS, allowed=()):
    guarded = Guard(app.create_app(queue, ModelInfo.of(options), lambda: True), TOKEN, "127.0.0.1", allowed)
    return TestClient(guarded, "http://127.0.0.1:8000", headers={"Authorization": f"Bearer {TOKEN}"})


@pytest.fixture
def client(queue):
    return client_of(queue)


def send(client, timeline=SHORT, **fields):
    form = {"prompt": "A man.", "timeline": json.dumps(timeline), **fields}
    return client.post("/v1/videos", data=form, files={"input_reference": (CASES / "wide.png").read_bytes()})


def create(client, timeline=SHORT, **fields):
    return send(client, timeline, **fields).raise_for_status().json()["id"]


def add(queue, name, model_id="ours", **facts):
    queue.folder(name).mkdir()
    queue.add(name, facts, model_id)


def until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def working(queue, options=OPTIONS):
    def work():
        with suppress(Cancelled, SystemExit):
            worker.work(worker.PatientQueue(queue.out), options, silent, stopping)

    stopping, queue.worker_state = Event(), {}
    (thread := Thread(target=work, daemon=True)).start()
    try:
        until(lambda: "is_ready" in queue.worker_state or not thread.is_alive())
        yield
    finally:
        stopping.set()
        thread.join(30)
        caches.PASSES.root = caches.TENSORS.root = None
        queue.worker_state = {}


def wait_for(queue, job):
    until(lambda: queue.get(job).status in ("completed", "failed"))
    assert queue.get(job).error is None


@pytest.fixture
def full_disk(monkeypatch):
    """While `is_full`, no space is free and SQLite refuses each write. Request it before any queue."""
    state = SimpleNamespace(is_full=lambda: False, refusals=0, free_bytes=2**40)

    class Connection(sqlite3.Connection):
        def execute(self, statement, *values):
            if state.is_full() and not statement.lstrip().startswith(("SELECT", "PRAGMA")):
                state.refusals += 1
                error = sqlite3.OperationalError("database or disk is full")
                error.sqlite_errorname = "SQLITE_FULL"
                raise error
            return super().execute(statement, *values)

    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda *given, **named: connect(*given, **named, factory=Connection))
    monkeypatch.setattr(disk, "free_disk_bytes", lambda _: 0 if state.is_full() else state.free_bytes)
    monkeypatch.setattr(disk, "_SECONDS_BETWEEN_LOOKS", 0.01)
    return state


def test_on_a_full_disk_jobs_wait_health_says_so_and_a_delete_makes_room(full_disk, queue, client):
    with working(queue):
        old = create(client)
        wait_for(queue, old)
        running, waiting = create(client, THREE_PASSES), create(client, seed=1)
        full_disk.is_full = lambda: queue.files(old).video.exists()
        until(lambda: full_disk.refusals)
        health, refused = client.get("/health"), send(client)
        assert (health.status_code, health.json()) == (503, {"status": "disk_full"})
        assert client.post("/v1/studio").json()["is_disk_full"]
        assert refused.status_code == 507 and len(list(queue.own_folder.glob("video_*"))) == 3
        assert client.delete(f"/v1/videos/{old}").status_code == 200 and queue.get(old) is None
        wait_for(queue, running), wait_for(queue, waiting)
        assert client.get("/health").status_code == 200


def test_a_job_whose_pass_cannot_be_written_waits_and_can_be_cancelled(full_disk, queue, client, monkeypatch):
    def keep(store, name, content):
        if not is_freed.is_set():
            full_disk.free_bytes = 2**20  # enough for the queue, and not for the job
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(store, name, content)

    is_freed, original = Event(), PassStore._keep
    monkeypatch.setattr(PassStore, "_keep", keep)
    jobs = [create(client, seed=seed) for seed in range(2)]
    with working(queue):
        for job in jobs:
            until(lambda job=job: queue.get(job).state.get("stage") == "waiting for disk space")
            assert client.get("/health").status_code == 503
            if job == jobs[0]:
                client.delete(f"/v1/videos/{job}")
        is_freed.set()
        full_disk.free_bytes = 2**40
        wait_for(queue, jobs[1])
        assert client.get("/health").status_code == 200 and not list(queue.out.rglob(f"*{jobs[0]}*"))


def test_another_disk_that_is_full_is_not_waited_for(tmp_path):
    def work():
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        disk.outlasting_a_full_disk(work, tmp_path)


def test_the_supervisor_outlasts_a_full_disk_and_takes_the_server_along_if_it_ends(full_disk, queue, monkeypatch):
    starts, gave_up = queue.out / "starts", Event()
    script = f"import os, time; open({str(starts)!r}, 'a').write(f'{{os.getpid()}} '); time.sleep(600)"

    def kill_worker(number):
        until(lambda: starts.exists() and len(starts.read_text().split()) == number)
        psutil.Process(int(starts.read_text().split()[-1])).kill()

    with Supervisor(queue, [sys.executable, "-c", script], gave_up.set) as supervisor:
        full_disk.is_full = lambda: True
        kill_worker(1)
        until(lambda: full_disk.refusals)
        full_disk.is_full = lambda: False
        until(lambda: len(starts.read_text().split()) == 2)
        assert not gave_up.is_set()
        fail_on_call(monkeypatch, Queue, "take_back", 1, sqlite3.DatabaseError("the queue is malformed"))
        kill_worker(2)
        assert gave_up.wait(60) and supervisor.exit_code == 1


def test_the_queue_gives_up_on_what_keeps_killing_the_worker_and_has_a_limit(queue, monkeypatch):
    monkeypatch.setattr(limits, "WAITING_JOBS", 2)
    queue.open_for(["ours"], {})
    add(queue, "video_a"), add(queue, "video_b")
    with pytest.raises(QueueFull):
        add(queue, "video_c")
    for has_died in (True, False, False, True, True):
        assert queue.take_next().id == "video_a"
        queue.take_back(has_died)
    assert queue.get("video_a").error["code"] == "worker_died" and queue.take_next().id == "video_b"
    queue.tidy()
    assert not queue.folder("video_c").exists() and queue.folder("video_b").exists()
    sqlite3.connect(queue.own_folder / "queue.sqlite").execute("PRAGMA user_version = 99")
    with pytest.raises(h3run.InputError, match="a later h3run's"):
        Queue(queue.out)


@pytest.mark.parametrize(("new_passes", "status"), [(1, "queued"), (0, "failed")])
def test_only_a_new_pass_forgives_the_deaths_before_it(queue, client, monkeypatch, new_passes, status):
    def die(store, *made):
        if next(allowed, None) is None:
            died.set()
            raise SystemExit
        return original(store, *made)

    job, original = create(client, THREE_PASSES), PassStore.add
    monkeypatch.setattr(PassStore, "add", die)
    for count in (1, 0, new_passes):
        allowed, died = iter(range(count)), Event()
        with working(queue):
            assert died.wait(120)
        queue.take_back(has_died=True)
    assert queue.get(job).status == status


def test_a_job_waits_for_its_own_weights_whatever_they_are_called(queue, own_model, tmp_path, caplog):
    options = OPTIONS | {"model": str(own_model)}
    client, lora = client_of(queue, options), own_model / "lora.safetensors"
    moved = shutil.copytree(own_model, tmp_path / "moved")
    unhashed = create(client)
    with working(queue, options):
        wait_for(queue, unhashed)
        ready = queue.worker_state
    unhashed = create(client, seed=1)
    queue.worker_state = ready
    hashed = create(client, seed=2)

    content = lora.read_bytes()
    lora.write_bytes(content[:-2] + bytes([content[-2] ^ 1]) + content[-1:])
    with working(queue, options):
        assert client.get(f"/v1/videos/{hashed}").json()["stage"] == "waiting for the model that it was sent to"
        later = send(client, seed=3).json()
        assert not later["jobs_ahead"]
        wait_for(queue, later["id"])
    assert [queue.get(job).status for job in (unhashed, hashed)] == ["queued", "queued"]
    assert "sent to another model, LoRA, patch or shift: 2" in caplog.text
    with working(queue, OPTIONS | {"model": str(moved)}):
        wait_for(queue, hashed)


def test_a_models_ids_cover_its_loras_patch_and_shifts_and_not_its_precision():
    lora = str(TINY / "lora.safetensors")
    changes = [{"checkpoint": "none"}, {"loras": [lora]}, {"loras": [f"{lora}:0.5"]}, {"patch": "unrouted"}]
    changes += [{"video_shift": 2.0}, {"audio_shift": 2.0}, {}, {"precision": "bf16"}]
    served = [ModelInfo.of(OPTIONS | change) for change in changes]
    for ids in ([it.files_id() for it in served], [it.hash_id(h3run.Runner(**it.options).build) for it in served]):
        assert len(set(ids)) == len(changes) - 1 and ids[-1] == ids[-2]


def test_the_first_releases_folder_opens_whole_and_becomes_private(queue, client):
    done = create(client)
    with working(queue):
        wait_for(queue, done)
    waiting, foreign, deleted = create(client, seed=1), create(client, seed=2), create(client, prompt="Secret.")
    listed = client.get("/v1/videos", params={"after": deleted}).json()
    with closing(sqlite3.connect(queue.own_folder / "queue.sqlite")) as database:
        database.executescript(f"""
            PRAGMA secure_delete = OFF; ALTER TABLE jobs DROP COLUMN model_id; DROP TABLE passes;
            UPDATE jobs SET status = 'deleted', facts = NULL WHERE id = '{deleted}'; PRAGMA user_version = 1;
            UPDATE jobs SET facts = json_set(facts, '$.model', 'other') WHERE id = '{foreign}';
        """)
    for folder in (queue.out, queue.own_folder):
        folder.chmod(0o755)
    listed["data"][0]["model"] = "other"

    queue = Queue(queue.out)
    assert client_of(queue).get("/v1/videos").json() == listed
    assert [folder.stat().st_mode & 0o777 for folder in (queue.out, queue.own_folder)] == [0o755, 0o700]
    queue.tidy(), queue.scrub()
    assert not any(b"Secret" in path.read_bytes() for path in queue.out.rglob("*") if path.is_file())
    with working(queue):
        wait_for(queue, waiting)
        assert queue.get(foreign).is_for_another_model


def test_no_page_of_the_queue_keeps_a_deleted_prompt(queue):
    chance, names = random.Random(0), [f"video_{number:03}" for number in range(60)]
    for name in names:
        add(queue, name, prompt=f"<{name}>" * chance.choice([1, 20, 900]))
    for name in chance.sample(names, 30):
        queue.delete(name)
        stored = b"".join(path.read_bytes() for path in queue.own_folder.glob("queue.sqlite*"))
        assert f"<{name}>".encode() not in stored
    assert len(queue.page(None, 100, True)) == 30


def test_an_evaluation_under_way_does_not_bring_a_deleted_video_back(queue, client, monkeypatch):
    def evaluate(video):
        verdicts = original(video)
        queue.delete(job)
        return verdicts

    job, module = create(client), importlib.import_module("h3run.verdicts.evaluate")
    with working(queue):
        wait_for(queue, job)
    original = module.evaluate
    monkeypatch.setattr(module, "evaluate", evaluate)
    assert client.get(f"/v1/videos/{job}/evaluation").status_code == 404 and not list(queue.out.rglob(f"*{job}*"))


@pytest.mark.filterwarnings("ignore:Duplicate Operation ID")
def test_every_route_but_health_needs_the_token(queue, client):
    paths = app.create_app(queue, ModelInfo.of(OPTIONS), lambda: True).openapi()["paths"]
    assert {"/v1/plan", "/v1/models", "/v1/studio", "/v1/videos/{video}/sketch"} < paths.keys()
    for path, methods in paths.items():
        for method, token in itertools.product(methods, ("", "Bearer wrong")):
            answer = client.request(method, re.sub(r"{\w+}", "0", path), headers={"Authorization": token})
            assert answer.status_code == (200 if path == "/health" else 401), (method, path)


def test_a_token_that_the_server_made_is_printed(cli, monkeypatch):
    def serve(out, served, command, address, names, token, announce):
        announce(8000), tokens.append(token)
        return 0

    tokens = []
    monkeypatch.setattr(app, "serve", serve)
    assert cli("serve", *ON_MINI).out == f"http://127.0.0.1:8000/#token={tokens[0]}\n"


@pytest.mark.parametrize(
    ("allowed", "host", "origin", "status"),
    [
        ("studio.example", "127.0.0.1:8000", "https://studio.example", 200),
        ("Studio.example", "studio.example", "http://studio.example:8080", 200),
        ("https://studio.example:8443/", "127.0.0.1:8000", "https://studio.example:8443", 200),
        ("studio.example:443", "studio.example:80", "https://studio.example", 200),
        ("fd00::1", "127.0.0.1:8000", "http://[fd00::1]:8080", 200),
        ("studio.example:8443", "127.0.0.1:8000", "https://studio.example:9000", 403),
        ("studio.example", "studio.example:8080", "http://studio.example:9000", 403),
        ("studio.example", "127.0.0.1:8000", "https://other.studio.example", 403),
        ("studio.example", "127.0.0.1:8000", "https://studio.example.other.example", 403),
        ("studio.example", "127.0.0.1:8000", "http://127.0.0.1:9000", 403),
        ("studio.example", "127.0.0.1:8000", "null", 403),
        ("studio.example", "other.example", "https://studio.example", 403),
    ],
)
def test_behind_a_proxy_only_pages_at_an_allowed_name_are_answered(queue, allowed, host, origin, status):
    client, headers = client_of(queue, allowed=[allowed]), {"Host": host, "Origin": origin}
    assert client.post("/v1/studio", headers=headers).status_code == status
    assert client.post("/v1/studio", headers=headers | {"Sec-Fetch-Site": "same-site"}).status_code == 403


def test_a_timeline_may_be_as_large_as_the_limit(client, monkeypatch):
    text = json.dumps({"frames": ["W", "J"] * 20, "prompt": "路" * 200}, separators=(",", ":"), ensure_ascii=False)
    for spare, status in ((0, 200), (-1, 400)):
        monkeypatch.setattr(limits, "TIMELINE_BYTES", len(text.encode()) + spare)
        assert client.post("/v1/plan", content=text).status_code == status
        assert send(client, json.loads(text)).status_code == status


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ("timeline[preset]=back&timeline[preset]=back", "given twice"),
        ("timeline={}&timeline[preset]=back", "given twice"),
        ("timeline[preset=back", "not a field's name"),
        ("timeline" + "[a]" * 2000 + "=1", "not a field's name"),
        ("timeline[first_frame]=wide.png", "opens no path"),
    ],
)
def test_a_form_that_says_nothing_clear_is_refused(client, fields, words):
    answer = client.post("/v1/videos", content=fields, headers={"Content-Type": "application/x-www-form-urlencoded"})
    assert answer.status_code == 400 and words in answer.json()["error"]["message"]


def test_a_list_of_objects_may_come_row_by_row_as_the_javascript_sdk_sends_it(queue, client):
    timeline = segments((0, 1, ""), (1, 2, "W"))
    rows = [(f"timeline[segments][][{name}]", value) for row in timeline["segments"] for name, value in row.items()]
    parts = [(name, (None, str(value))) for name, value in [("prompt", "A."), ("timeline[unit]", "seconds"), *rows]]
    job = client.post("/v1/videos", files=[*parts, ("input_reference", (CASES / "wide.png").read_bytes())]).json()["id"]
    assert json.loads((queue.folder(job) / "asked.json").read_text())["timeline"].items() >= timeline.items()


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS])
def test_a_folder_with_no_file_locks_is_refused_with_what_to_do(cli, monkeypatch, number):
    def flock(*_):
        raise OSError(number, "no locks")

    monkeypatch.setattr("fcntl.flock", flock)
    refused = cli("serve", "--model", "mini", "--port", 0)
    assert refused.code == 2 and "Choose an --out on a local disk" in refused.err
