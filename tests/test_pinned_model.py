"""The default path, from `download` to a pinned record, against a Hub that the test runs."""

import errno
import hashlib
import json
import threading

import huggingface_hub
import pytest
from fake_hub import PIN, FakeHub
from huggingface_hub import constants
from support import small, write_json

import h3run
from h3run.loader import download, pin
from h3run.loader.hub import snapshot_folder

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
    assert not {"FL2VA/model.safetensors", "README.md", "vae/remote.py"} & set(hub.downloads)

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
    ],
)
def test_each_refusal_gets_its_own_advice(hub, cli, monkeypatch, refusal, token, advice):
    hub.refusal = refusal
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
