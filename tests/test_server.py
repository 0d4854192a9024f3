"""A real `h3run serve` on mini: through its API, and through the studio in a browser."""

import base64
import json
import socket
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import httpx
import numpy as np
import pytest
from support import EXAMPLES, ON_MINI, segments

import h3run
from benchmarks.serving import IMAGE, TOKEN, Server
from h3run.media.frames import read_frames
from h3run.parallel.processes import is_gone

ALLOWED = "localhost"
SHORT = json.dumps({"preset": "pan-left", "num_frames": 22, "steps": 2})
DATA_URL = "data:image/png;base64," + base64.b64encode(IMAGE.read_bytes()).decode()
HOSTILE = '</q><img src=x onerror="window.hacked = 1"><script>window.hacked = 1</script>\n& "so"'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    running = Server(tmp_path_factory.mktemp("server"), "--allow-host", ALLOWED)
    yield running
    workers = running.workers
    assert running.stop() == 143 and all(is_gone(worker.pid) for worker in workers)
    written = [running.log, *(path for path in running.out.rglob("*") if path.is_file())]
    assert not any(TOKEN.encode() in path.read_bytes() for path in written)


def made(server, answer):
    video = server.wait_for(answer.raise_for_status().json()["id"])
    assert video["status"] == "completed", video
    return video


def frames_of(server, video):
    return np.stack(list(read_frames(server.out / f"{video}.mp4")))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_openais_client_creates_polls_downloads_and_deletes(server):
    from openai import NotFoundError, OpenAI

    videos = OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=TOKEN).videos
    first = videos.create_and_poll(
        prompt="Lights.", input_reference=IMAGE, seconds="1", size="64x32", poll_interval_ms=50
    )
    assert (first.status, first.progress, first.seconds, first.size, first.model) == (
        "completed",
        100,
        "1",
        "64x32",
        "mini",
    )
    path = server.out / f"{first.id}.mp4"
    assert videos.download_content(first.id).read() == path.read_bytes() and server.client.get("/health").is_success
    assert all(check.status != "fails" for check in h3run.verify(path))
    part = server.client.get(f"/v1/videos/{first.id}/content", headers={"Range": "bytes=4-7"})
    assert (part.status_code, part.content) == (206, b"ftyp")

    kept = frames_of(server, first.id)
    more = server.client.post(
        "/v1/videos/extensions", json={"video": {"id": first.id}, "prompt": "More.", "seconds": 1}
    )
    longer = videos.retrieve(more.json()["id"])
    assert videos.delete(first.id).deleted and not list(server.out.glob(f"{first.id}*"))
    with pytest.raises(NotFoundError):
        videos.retrieve(first.id)
    assert (
        videos.poll(longer.id, poll_interval_ms=50).seconds == "2" and (frames_of(server, longer.id)[:24] == kept).all()
    )
    assert longer.id in [video.id for video in videos.list(limit=1, order="asc")]


def test_json_gives_what_the_command_gives(server, cli, tmp_path):
    asked = {"prompt": "Lights.", "input_reference": DATA_URL, "timeline": json.loads(SHORT), "seed": 5}
    video = made(server, server.client.post("/v1/videos", json=asked))["id"]
    (tmp_path / "t.json").write_bytes(server.client.get(f"/v1/videos/{video}/timeline").content)
    assert cli("generate", "t.json", *ON_MINI).code == 0
    ours, theirs = (
        server.client.get(f"/v1/videos/{video}/record").json(),
        json.loads((tmp_path / "generated.run.json").read_text()),
    )
    assert ours["result"]["pictures_sha256"] == theirs["result"]["pictures_sha256"]
    example = EXAMPLES / "long.json"
    assert server.client.post("/v1/plan", content=example.read_bytes()).json() == cli("plan", example, "--json").json


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": ""}, 401),
        ({"Authorization": f"Bearer {TOKEN}x"}, 401),
        ({"Host": "elsewhere.example"}, 403),
        ({"Host": "10.1.2.3"}, 403),
        ({"Origin": "http://elsewhere.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
    ],
)
def test_only_its_own_users_and_pages_are_answered(server, headers, status):
    assert server.client.get("/v1/videos", headers=headers).status_code == status


@pytest.mark.parametrize(
    ("fields", "words", "param"),
    [
        ({"input_reference": str(IMAGE)}, "opens no path", "input_reference"),
        ({"input_reference": {"image_url": "http://127.0.0.1/a.png"}}, "opens no path", "input_reference"),
        ({"timeline": {"preset": "back", "first_frame": str(IMAGE)}}, "opens no path", "timeline"),
        ({"timeline": str(EXAMPLES / "preset.json")}, "not valid JSON", "timeline"),
        ({"input_reference": "data:image/png;base64,AAAA"}, "is not an image", "input_reference"),
        ({"input_reference": None}, "is missing", "input_reference"),
        ({"prompt": " "}, "is empty", "prompt"),
        ({"prompt": "\ud800"}, "unicode", "prompt"),
        ({"size": "100x100"}, "multiple of 32", "size"),
        ({"seconds": 3000}, "limited to 300 s", "timeline"),
        ({"size": "1920x1088", "timeline": {"preset": "back", "steps": 500}}, "as much work as", "timeline"),
        ({"timeline": {"clauses": ["a"] * 7}}, "too short", None),
        ({"timeline": {"frames": [None] * 600_000}}, "limit of 1 MiB", None),
        ({"size": "64x32", "width": 96}, "says otherwise", "size"),
        ({"sedd": 1}, "unknown field", None),
    ],
)
def test_bad_input_is_refused_before_it_is_queued(server, fields, words, param):
    while not server.client.get("/health").is_success:
        time.sleep(0.05)
    before = sorted(server.out.glob(".server/video_*"))
    answer = server.client.post(
        "/v1/videos", content=json.dumps({"prompt": "A.", "input_reference": DATA_URL} | fields)
    )
    error = answer.json()["error"]
    assert (answer.status_code, error["param"]) == (400, param) and words in error["message"]
    assert sorted(server.out.glob(".server/video_*")) == before


def test_a_large_upload_is_refused_by_its_header_or_as_it_arrives(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = (
            f"POST /v1/videos HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: {10**10}"
        )
        connection.sendall(f"{head}\r\n\r\n".encode())
        assert b" 413 " in connection.recv(100)
    assert server.client.post("/v1/plan", content=iter([bytes(2**20)] * 33)).status_code == 413


def test_a_failed_job_and_a_cancelled_one_hold_up_no_other(server):
    endless = server.create(seconds=290).json()["id"]
    failing = server.create(timeline=json.dumps(json.loads(SHORT) | {"cfg_scale": 1e39})).json()
    last = server.create(timeline=SHORT, seed=9)
    assert last.json()["jobs_ahead"] == 2 and server.wait_for(endless, passes_done=1)["seconds_left"] > 0
    assert server.client.get(f"/v1/videos/{endless}/content").status_code == 409
    assert all(server.client.get(f"/v1/videos/{endless}/{part}").is_success for part in ("passes/0", "sketch"))
    assert server.client.delete(f"/v1/videos/{endless}").json()["deleted"]
    made(server, last)
    assert "not finite" in server.wait_for(failing["id"])["error"]["message"]
    assert not list(server.out.rglob(f"*{endless}*"))


@pytest.mark.slow
def test_jobs_go_on_from_their_last_pass_when_the_worker_or_the_server_is_killed(server):
    long = server.create(timeline=json.dumps(segments((0, 25, "K"), steps=3)), size="64x32", seed=77)
    waiting = server.create(timeline=SHORT, seed=78)
    server.wait_for(long.json()["id"], passes_done=1)
    server.workers[0].kill()
    server.wait_for(long.json()["id"], passes_done=3)
    [worker] = server.workers
    server.process.kill()
    server.process.wait()
    server.start()
    record = server.client.get(f"/v1/videos/{made(server, long)['id']}/record").json()
    assert [it["reused"] for it in record["result"]["passes"]][:3] == [True] * 3
    assert made(server, waiting) and is_gone(worker.pid)


@pytest.mark.slow
def test_a_server_on_two_processes_finishes_a_job(tmp_path):
    split = Server(tmp_path, "--gpus", "2")
    try:
        video, workers = made(split, split.create())["id"], split.workers
        assert split.client.get(f"/v1/videos/{video}/record").json()["build"]["processes"] == 2
    finally:
        code = split.stop()
    assert code == 143 and all(is_gone(worker.pid) for worker in workers)
    assert all(check.status != "fails" for check in h3run.verify(split.out / f"{video}.mp4"))


def traces(server, *texts):
    files = [path for path in server.out.parent.rglob("*") if path.is_file()]
    return [path for path in files if any(text.encode() in path.read_bytes() for text in texts)]


def test_a_deleted_job_leaves_nothing_but_what_another_needs(server):
    def kept_files():
        return {path for path in server.out.parent.rglob("*") if path.is_file() and "digests" not in path.parts}

    # h3run's own clauses are nobody's trace, and stay cached. Guidance adds the one for no keys, as it does below.
    made(server, server.create(timeline=json.dumps(json.loads(SHORT) | {"cfg_scale": 2})))
    made(server, server.create(timeline=SHORT, seed=40))
    before = kept_files()
    written = {"clauses": ["the man walks on past a secret door"] * 7, "steps": 2}
    first, twin = (made(server, server.create(prompt="Secret one.", timeline=SHORT))["id"] for _ in range(2))
    others = [
        made(server, server.create(prompt="Secret two.", timeline=json.dumps(written)))["id"],
        server.create(prompt="Secret three.", timeline=json.dumps(json.loads(SHORT) | {"cfg_scale": 1e39})).json()[
            "id"
        ],
    ]
    assert server.wait_for(others[1])["status"] == "failed"
    server.client.get(f"/v1/videos/{twin}/evaluation").raise_for_status()
    server.client.delete(f"/v1/videos/{first}").raise_for_status()
    again = made(server, server.create(prompt="Secret one.", timeline=SHORT))["id"]
    assert server.client.get(f"/v1/videos/{again}/record").json()["result"]["passes"][0]["reused"]

    endless = {"preset": "pan-left", "duration": 290, "steps": 2}
    running, queued = (
        server.create(prompt="Secret four.", timeline=json.dumps(endless)).json()["id"] for _ in range(2)
    )
    server.wait_for(running, passes_done=2)
    assert traces(server, "Secret")
    for video in (queued, running, twin, again, *others):
        server.client.delete(f"/v1/videos/{video}").raise_for_status()
    last = made(server, server.create(timeline=SHORT, seed=40))["id"]  # so the worker has let go of them all
    server.client.delete(f"/v1/videos/{last}").raise_for_status()
    assert not traces(server, "Secret", "secret door") and kept_files() <= before


def test_a_token_that_was_given_is_not_printed_and_the_folder_is_private(server):
    assert server.address == f"http://127.0.0.1:{server.port}/"
    assert [folder.stat().st_mode & 0o777 for folder in (server.out, server.out / ".server")] == [0o700, 0o700]


def test_head_gives_what_get_gives_less_the_content(server):
    video = made(server, server.create(timeline=SHORT, seed=41))["id"]
    for path in ("/health", "/v1/models", *(f"/v1/videos/{video}{part}" for part in ("", "/content", "/lanes"))):
        head, whole = server.client.head(path), server.client.get(path)
        assert (head.status_code, head.content, int(head.headers["content-length"])) == (200, b"", len(whole.content))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_openais_client_sends_a_timeline_as_an_object_and_other_clients_fields(server):
    from openai import BadRequestError, NotFoundError, OpenAI, omit

    client = OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=TOKEN)
    assert [model.id for model in client.models.list()] == [client.models.retrieve("mini").id] == ["mini"]
    with pytest.raises(NotFoundError):
        client.models.retrieve("sora-2")

    def create(**more):
        return client.videos.create(prompt="Lights.", input_reference=IMAGE, extra_body=more)

    def timeline_of(video):
        assert client.videos.poll(video.id, poll_interval_ms=20).status == "completed"
        return server.client.get(f"/v1/videos/{video.id}/record").json()["request"]["timeline"]

    timeline = segments(*((at / 4, at / 4 + 0.25, ["W", "", "W+J"][at % 3]) for at in range(9)), cfg_scale=1.5)
    first = create(timeline=timeline, user="ann", num_inference_steps=2, width=96, height=32)
    assert timeline_of(first).items() >= (timeline | {"steps": 2, "width": 96, "height": 32}).items()
    clauses = [f"the man walks on and on {count}" for count in range(7)]
    more = {"video": {"id": first.id}, "timeline": {"clauses": clauses}, "num_inference_steps": 1, "user": "ann"}
    take = client.videos.extend(
        prompt="On.", seconds=omit, video=omit, extra_body=more
    )  # its own `video` takes only files
    assert (timeline_of(take)["cues"][-1]["actions"]["clauses"], timeline_of(take)["steps"]) == (clauses, 1)

    # The client drops each None, and any "" that starts a list or a column.
    for lossy in (
        {"frames": ["", "", *"W" * 30]},
        {"slots": ["W", None, None, None, None, None, *"W" * 6]},
        segments((0, 1, ""), (1, 2, "W")),
        segments((0, 1, []), (1, 2, ["W", "J"])),
    ):
        with pytest.raises(BadRequestError, match="as JSON text"):
            create(timeline=lossy)


def test_a_folder_or_a_port_that_is_taken_is_named(server, cli):
    assert "another server is using" in cli("serve", *ON_MINI, "--out", server.out, "--port", 0).err
    assert "Choose another --port" in cli("serve", *ON_MINI, "--port", server.port).err


@pytest.mark.parametrize("name", ["quickstart", "frames", "slots", "preset", "long", "segments"])
def test_an_opened_timeline_has_bars_that_say_the_same(server, name):
    opened = server.client.post("/v1/studio/timeline", content=(EXAMPLES / f"{name}.json").read_bytes()).json()
    bars = [(bar["start"], bar["end"], bar["key"]) for bar in opened["bars"]]
    told = h3run.plan(EXAMPLES / f"{name}.json").frame_keys()
    again = h3run.plan(segments(*bars)).frame_keys()
    assert opened["notes"] == [] and again[: len(told)] + [""] * (len(told) - len(again)) == told


@pytest.fixture
def page(server, browser):
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    with browser.new_page() as opened:
        errors, requests = [], []
        opened.on("pageerror", lambda error: errors.append(error))
        opened.on("request", lambda request: requests.append(request.url))
        opened.goto(f"{server.address}#token={TOKEN}")
        opened.wait_for_selector("#stage img")
        yield opened
        own = ("http://127.0.0.1:", f"http://{ALLOWED}:")
        assert not errors and all(url.removeprefix("blob:").startswith(own) for url in requests)


def chosen(page):
    return page.locator('#takes [aria-current="true"]').get_attribute("data-id")


@pytest.mark.slow
def test_played_keys_become_a_video_and_a_retake_keeps_its_start(server, page):
    from playwright.sync_api import expect

    expect(page.locator("#notice")).to_contain_text("not H3-World")
    assert TOKEN not in page.url
    page.keyboard.press("r")
    page.keyboard.down("ArrowLeft")
    page.wait_for_timeout(4600)
    page.evaluate("dispatchEvent(new Event('blur'))")  # and its key-up never comes
    page.keyboard.down("KeyK")
    expect(page.locator("#recording")).to_be_hidden()
    page.keyboard.up("KeyK")
    expect(page.locator("#clauses span").last).to_have_text("the man stands still, camera tilts up")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#take-verdict")).to_have_text("It follows the keys")
    first = chosen(page)
    stretches = [it for it in h3run.evaluate(server.out / f"{first}.mp4").stretches if it.verdict == "pass"]
    assert [it.clause.partition("camera ")[2] for it in stretches] == ["pans left slowly", "tilts up"]

    page.fill("#scrub", "47")
    page.click("#retake")
    page.click("#presets >> text=tilt-down")
    page.fill("#prompt", HOSTILE)
    page.click("#generate")
    expect(page.locator(f'li:has(> [data-id="{first}"]) li .take')).to_contain_text("cut at 2.00 s")
    assert page.text_content("#take-prompt") == HOSTILE and page.evaluate("window.hacked") is None
    retake = frames_of(server, chosen(page))
    assert len(retake) == 124 and (retake[:48] == frames_of(server, first)[:48]).all()
    with page.expect_download() as saving:
        page.click("text=↓ Video")
    assert saving.value.path().read_bytes() == (server.out / f"{chosen(page)}.mp4").read_bytes()


@pytest.mark.slow
def test_bars_are_edited_by_pointer_and_keyboard_and_a_reload_keeps_them(page):
    from playwright.sync_api import expect

    lane = page.locator('.lane[data-key="W"]').bounding_box()

    def drag(start, end):
        page.mouse.move(lane["x"] + lane["width"] * start * 24 / 124, lane["y"] + 8)
        page.mouse.down()
        page.mouse.move(lane["x"] + lane["width"] * end * 24 / 124, lane["y"] + 8, steps=3)
        page.mouse.up()

    def bars():
        return [bar.get_attribute("title") for bar in page.locator("button.bar").all()]

    drag(1, 2)
    drag(1.5, 2)
    drag(2.49, 2.99)
    assert bars() == ["walks forward, 1.50 to 3.00 s"]
    for key in ["ArrowDown"] * 2 + ["ArrowRight"] * 8 + ["Enter"] + ["Shift+ArrowRight"] * 6:
        page.keyboard.press(key)
    both = ["walks forward, 1.50 to 3.00 s", "walks backward, 2.00 to 3.25 s"]
    expect(page.locator("#remark-list .fail")).to_contain_text("W and S cancel")
    page.keyboard.press("Delete")
    page.fill("#prompt", "Unsent.")
    page.set_input_files("#picture-file", EXAMPLES.parent / "tests/fixtures/cases/wide.png")
    expect(page.locator("#picture-notes")).to_contain_text("the crop removes")

    page.reload()
    expect(page.locator("#picture-notes")).to_contain_text("the crop removes")
    page.click("#undo")
    assert bars() == both and page.input_value("#prompt") == "Unsent."
    page.fill("#width", "100")
    expect(page.locator("#shot .error:visible")).to_contain_text("100 is not a multiple of 32")
    page.set_input_files("#timeline-file", EXAMPLES / "long.json")
    expect(page.locator("#cost")).to_contain_text("3 passes")


@contextmanager
def proxy_to(server):
    """As nginx does by default, it replaces `Host`. Gives its port."""

    class Forwarding(BaseHTTPRequestHandler):
        def do_GET(self):
            headers = {name: value for name, value in self.headers.items() if name.lower() != "host"}
            content = self.rfile.read(int(self.headers.get("content-length", 0)))
            answer = client.request(self.command, self.path, headers=headers, content=content)
            self.send_response(answer.status_code)
            self.send_header("Content-Type", answer.headers["content-type"])
            self.end_headers()
            self.wfile.write(answer.content)

        def do_POST(self):
            self.do_GET()

    client = httpx.Client(base_url=server.address, trust_env=False)
    with client, ThreadingHTTPServer(("127.0.0.1", 0), Forwarding) as proxy:
        Thread(target=proxy.serve_forever).start()
        try:
            yield proxy.server_port
        finally:
            proxy.shutdown()


@pytest.mark.slow
def test_behind_a_proxy_the_studio_works_at_an_allowed_name_and_says_so_at_another(server, page):
    from playwright.sync_api import expect

    with proxy_to(server) as port:
        page.goto(f"http://127.0.0.1:{port}/#token={TOKEN}")
        expect(page.locator("#connection.waiting")).to_contain_text("--allow-host can add it")
        page.goto(f"http://{ALLOWED}:{port}/")
        page.fill("#token", TOKEN)
        page.keyboard.press("Enter")
        expect(page.locator("#cost")).to_contain_text("1 pass")
        expect(page.locator("#connection:not(.waiting)")).to_have_text("mini")
        page.goto("about:blank")
