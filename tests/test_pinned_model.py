"""The default path, from `download` to a pinned record, against a Hub that the test runs."""

import errno
import hashlib
import json
import re
import threading
import time

import huggingface_hub
import pytest
from fake_hub import PIN, FakeHub
from huggingface_hub import constants
from support import small, write_json

import h3run
from h3run.loader import download, pin
from h3run.loader import hub as client
from h3run.loader.hub import snapshot_folder
from h3run.machine import doctor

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
    monkeypatch.setattr(pin, "read_config", lambda _: tiny_pin)
    monkeypatch.setattr("h3run.runner.runner.is_full_size", lambda _: False)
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

    monkeypatch.setattr(doctor, "free_disk_bytes", lambda _: 69 * 2**30)
    with monkeypatch.context() as offline:
        go_offline(offline)
        assert disk()[0] == "fail" and "135.0 GB is still to fetch, and 74.1 GB is free" in disk()[1]
    cli("download")
    go_offline(monkeypatch)
    assert disk()[0] == "ok"
