"""The default path, from `download` to a pinned record, against a Hub that the test runs."""

import errno
import hashlib
import json
import re
import threading
import time
from dataclasses import replace

import huggingface_hub
import pytest
from fake_hub import PIN, FakeHub, sha256
from huggingface_hub import constants
from support import TINY, one_pass, small, tiny_parts, what_was_made, write_json

import h3run
from benchmarks import layouts
from h3run.loader import download, pin
from h3run.loader import hub as client
from h3run.loader.folder import Configs
from h3run.loader.hub import snapshot_folder
from h3run.machine import capacity, doctor

SHARD = "vae/diffusion_pytorch_model-00002-of-00002.safetensors"
INDEX = "vae/diffusion_pytorch_model.safetensors.index.json"
TOKEN = "hf_notARealTokenForTests"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = FakeHub()
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
    for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path / "hub")}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("H3RUN_CACHE", str(tmp_path / "cache"))

    tiny_pin = PIN.model_dump()
    tiny_pin["lora"] |= {"size": len(server.lora), "sha256": hashlib.sha256(server.lora).hexdigest()}
    server.pin = tiny_pin
    monkeypatch.setattr(pin, "read_config", lambda _: tiny_pin)
    monkeypatch.setattr("h3run.runner.runner._check_full_size_can_run", lambda *_: None)
    pin.load_pin.cache_clear()
    yield server
    pin.load_pin.cache_clear()
    server.shutdown()
    server.server_close()


@pytest.fixture
def generate(cli, tmp_path):
    timeline = write_json(tmp_path / "t.json", small())
    return lambda *flags: cli("generate", timeline, "--device", "cpu", "--overwrite", *flags)


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def build(tmp_path):
    return json.loads((tmp_path / "generated.run.json").read_text())["build"]


def test_generate_does_not_download_the_model_unasked(hub, generate):
    result = generate()
    assert result.code == 2 and "h3run download" in result.err and hub.downloads == []


def test_download_then_a_pinned_run_offline(hub, cli, generate, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    shown = cli("download", "--dry-run")
    assert f"huggingface.co/{PIN.base.repo}" in shown.err and "GB is free" in shown.err
    assert all(name.endswith(".index.json") for name in hub.downloads)

    assert cli("download").code == 0
    assert PIN.lora.file in hub.downloads and SHARD in hub.downloads
    assert not {"Ref2VA/model.safetensors", "README.md", "vae/remote.py"} & set(hub.downloads)

    go_offline(monkeypatch)
    assert generate().code == 0 and build(tmp_path)["pinned"] is True
    assert {check.status for check in h3run.verify(tmp_path / "generated.mp4")} == {"holds"}
    assert all(TOKEN.encode() not in path.read_bytes() for path in tmp_path.glob("generated.*"))
    for flags in (["--patch", "unrouted"], ["--checkpoint", "none"]):
        assert generate(*flags).code == 0 and build(tmp_path)["pinned"] is False


@pytest.mark.parametrize("name", [SHARD, INDEX, "transformer/config.json", PIN.lora.file])
def test_a_corrupt_cached_file_is_refused_offline_and_mended_by_download(hub, cli, generate, monkeypatch, name):
    cli("download")
    path = snapshot_folder(PIN.lora if name == PIN.lora.file else PIN.base) / name
    good = path.read_bytes()
    path.unlink()
    path.write_bytes(good[:-1] + b"!")
    with monkeypatch.context() as offline:
        go_offline(offline)
        result = generate()
    assert result.code == 1 and f"{name} does not match its pinned hash" in result.err

    hub.downloads.clear()
    assert cli("download").code == 0 and hub.downloads == [name] and path.read_bytes() == good


def test_a_hub_that_serves_other_bytes_is_refused(hub, cli):
    hub.tampered.add(SHARD)
    result = cli("download")
    assert result.code == 1 and "even when fetched again" in result.err


def test_download_goes_on_file_by_file(hub, cli):
    hub.unavailable.add(SHARD)
    assert cli("download").code == 1
    hub.unavailable.clear()
    hub.downloads.clear()
    assert cli("download").code == 0 and hub.downloads == [SHARD]


def test_an_own_folder_is_pinned_only_if_its_hashes_match(hub, generate, own_model, tmp_path, monkeypatch):
    (own_model / "lora.safetensors").unlink()
    assert generate("--model", own_model).code == 0
    assert hub.downloads == [PIN.lora.file] and build(tmp_path)["pinned"] is True

    with (own_model / "scheduler/scheduler_config.json").open("a") as config:
        config.write("\n")
    assert generate("--model", own_model).code == 0 and build(tmp_path)["pinned"] is False

    go_offline(monkeypatch)
    monkeypatch.setenv("H3RUN_CACHE", str(tmp_path / "no listing"))
    assert generate("--model", own_model).code == 0 and build(tmp_path)["pinned"] is None


def test_a_folder_without_a_lora_never_runs_without_one(hub, generate, own_model, monkeypatch):
    (own_model / "lora.safetensors").unlink()
    go_offline(monkeypatch)
    result = generate("--model", own_model)
    assert result.code == 1 and PIN.lora.repo in result.err and "HF_HUB_OFFLINE" in result.err


@pytest.mark.parametrize(
    ("refusal", "token", "advice"),
    [
        ((401, "GatedRepo"), None, "needs a Hugging Face token"),
        ((403, "GatedRepo"), TOKEN, "your token's account has no access"),
        ((401, "RepoNotFound"), TOKEN, "refused your token"),
        ((404, "RevisionNotFound"), None, "does not have its pinned revision"),
        ((402, "EgressLimitReached"), TOKEN, "download allowance is used up"),
        ((402, ""), TOKEN, "download allowance is used up"),
        ((403, ""), TOKEN, "forbidden (HTTP 403)"),
        ((403, ""), None, "forbidden (HTTP 403)"),
        ((429, ""), None, "Wait a few minutes"),
        ((503, ""), None, "HTTP 503. Try again later"),
    ],
)
def test_each_refusal_gets_its_own_advice(hub, cli, monkeypatch, refusal, token, advice):
    hub.refusal = refusal
    monkeypatch.setattr(time, "sleep", lambda _: None)
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    result = cli("download")
    assert result.code == 1 and advice in result.err and TOKEN not in result.err


def test_no_network_gets_its_own_advice(hub, cli):
    hub.shutdown()
    hub.server_close()
    assert "cannot be reached" in cli("download").err


def test_a_full_disk_gets_its_own_advice_before_or_during(hub, cli, monkeypatch):
    with monkeypatch.context() as small_disk:
        small_disk.setattr(download, "free_disk_bytes", lambda _: 1000)
        assert "too little disk" in cli("download").err and SHARD not in hub.downloads

    def no_space(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", no_space)
    assert "the disk is full" in cli("download").err


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusing_xet_store_is_named(hub, cli, monkeypatch, status):
    pytest.importorskip("hf_xet")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    hub.xet_refusal = status
    result = cli("download")
    advice = result.err.splitlines()[-1]
    assert result.code == 1 and "Xet store" in advice and "HF_HUB_DISABLE_XET=1" in advice and "SIGNED" not in advice


def test_a_gated_repositorys_hidden_hashes_are_never_stored_or_believed(hub, cli, tmp_path):
    hub.hides_hashes = True
    refused = cli("download")
    assert refused.code == 1 and "Accept its terms" in refused.err and hub.downloads == []

    hub.hides_hashes = False
    client.listing(PIN.base)
    [stored] = tmp_path.glob("cache/listings/*.json")
    stored.write_text(re.sub('"[0-9a-f]{64}"', f'"{"*" * 64}"', stored.read_text()))  # as an earlier release left it
    assert cli("download").code == 0 and len(hub.downloads) == len(set(hub.downloads))


@pytest.mark.parametrize("own_folder", [False, True])
def test_what_the_hubs_own_client_fetched_runs_offline_with_no_cache_of_ours(
    hub, generate, tmp_path, monkeypatch, own_folder
):
    folder = tmp_path / "own" if own_folder else None
    huggingface_hub.snapshot_download(PIN.base.repo, revision=PIN.base.revision, local_dir=folder, endpoint=hub.url)
    client.fetch(PIN.lora, PIN.lora.file)
    go_offline(monkeypatch)
    (tmp_path / "cache").touch()  # so it cannot be written
    result = generate(*(["--model", folder] if folder else []))
    assert result.code == 0 and build(tmp_path)["pinned"] is True, result.err


def test_download_needs_no_cache_of_ours(hub, cli, tmp_path):
    (tmp_path / "cache").touch()
    assert cli("download").code == 0


def test_files_cached_under_another_revision_need_no_disk(hub, cli, monkeypatch):
    cli("download")
    snapshot_folder(PIN.base).rename(snapshot_folder(PIN.base).with_name("0" * 40))
    hub.downloads.clear()
    monkeypatch.setattr(download, "free_disk_bytes", lambda _: 1000)
    assert cli("download").code == 0 and hub.downloads == []


def test_doctor_holds_the_disk_against_what_is_still_to_fetch(hub, cli, monkeypatch):
    def disk():
        return doctor.Doctor(None, None, "cpu", "exact", lambda *_: None)._disk()

    monkeypatch.setattr(capacity, "free_disk_bytes", lambda _: 69 * 2**30)
    with monkeypatch.context() as offline:
        go_offline(offline)
        assert disk()[0] == "fail" and "135.0 GB is still to fetch, and 74.1 GB is free" in disk()[1]
    cli("download")
    go_offline(monkeypatch)
    assert disk()[0] == "ok"


def test_fl2va_in_the_cache_is_noticed_used_and_counts_as_pinned(hub, cli, generate, tmp_path, monkeypatch):
    layouts.write_fl2va(TINY, tiny_parts(), tmp_path / "made/FL2VA")
    hub.base |= {
        path.relative_to(tmp_path / "made").as_posix(): path.read_bytes() for path in tmp_path.glob("made/**/*.*")
    }
    # The real model's configs are diffusers' defaults, which the tiny one's are not.
    monkeypatch.setattr(Configs, "of_fl2va", lambda folder: replace(Configs.of_diffusers(TINY), folder=folder))
    huggingface_hub.snapshot_download(
        PIN.base.repo, revision=PIN.base.revision, allow_patterns="FL2VA/*", endpoint=hub.url
    )
    hub.downloads.clear()
    assert "FL2VA/ is in the cache" in cli("download").err and hub.downloads == [PIN.lora.file]

    go_offline(monkeypatch)
    assert "FL2VA/ is in the cache; 0.0 GB is still" in cli("doctor", "--device", "cpu").out
    for flags in ([], ["--model", tmp_path / "made"]):
        assert generate(*flags).code == 0 and build(tmp_path)["pinned"] is True
    with (tmp_path / "made/FL2VA/model_index.json").open("a") as index:
        index.write(" ")
    assert generate("--model", tmp_path / "made").code == 0 and build(tmp_path)["pinned"] is False


@pytest.fixture
def compact(hub, tmp_path):
    """The Hub also has a compact set and a turbo LoRA, made from the tiny model."""
    for part, tensors in layouts.comfyui_parts(Configs.of_diffusers(TINY), tiny_parts()).items():
        layouts.write_safetensors(tmp_path / "part", tensors)
        content, file = (tmp_path / "part").read_bytes(), PIN.compact[part]
        hub.others[file] = {file.file: content}
        hub.pin["compact"][part] |= {"size": len(content), "sha256": sha256(content)}
    hub.others[PIN.turbo] = {PIN.turbo.file: hub.lora}
    hub.pin["turbo"] |= {"sha256": sha256(hub.lora), "alpha": 2}
    pin.load_pin.cache_clear()


def test_the_compact_model_is_fetched_checked_and_said_to_approximate(
    hub, compact, cli, generate, tmp_path, monkeypatch
):
    assert "h3run download --model compact" in generate("--model", "compact").err
    assert cli("download", "--model", "compact", "--lora", "turbo").code == 0 and SHARD not in hub.downloads
    go_offline(monkeypatch)
    made = generate("--model", "compact", "--lora", "turbo")
    assert "only approximate" in made.err and "nobody has measured" in made.err
    assert "only approximate" in build(tmp_path)["model_notice"] and build(tmp_path)["pinned"] is False
    assert cli("replay", "generated.mp4", "--json").json["identical"]

    path = download.compact_files()["vae"].path
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    assert f"{path.name} does not match its pinned hash" in generate("--model", "compact").err


def test_a_compact_file_that_the_hub_has_replaced_is_not_fetched(hub, compact, cli):
    file = PIN.compact["transformer"]
    hub.others[file][file.file] += b" "
    assert "now has another" in cli("download", "--model", "compact").err and file.file not in hub.downloads


def test_turbo_takes_8_steps_and_its_pinned_alpha(hub, compact, tmp_path):
    turbo, by_file = (h3run.Runner(TINY, "cpu", loras=[it]) for it in ("turbo", (TINY / "lora.safetensors", 2 / 8)))
    assert what_was_made(one_pass(turbo, small(steps=None))) == what_was_made(one_pass(by_file, small(steps=8)))


@pytest.mark.usefixtures("no_measuring")
@pytest.mark.slow
def test_the_profiles_experiment_runs_compact_and_turbo_where_they_are_at_hand(hub, compact, cli, monkeypatch):
    monkeypatch.setattr("h3run.experiment.conduct.is_full_size", lambda _: True)
    flags = [
        "--first-frame",
        small()["first_frame"],
        "--scene-prompt",
        "A.",
        "--width",
        32,
        "--height",
        32,
        "--steps",
        1,
    ]
    cli("download")
    result = cli("experiment", "profiles", *flags, "--seed", 0, "--device", "cpu", "--json")
    assert [it["arm"]["name"] for it in result.json["arms"]] == ["exact", "fp8", "int8", "fast", "turbo"]
    assert "compact is left out" in result.err and "nobody has measured" in result.err
