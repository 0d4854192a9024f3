import json
import shutil
import threading
from itertools import chain

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support import DEVICES, TINY, latents_hashes, small

import h3run
from h3run.loader import digests
from h3run.loader.pin import load_pin
from h3run.model.tokens import Tokenizer
from h3run.model.weights import shards
from h3run.model.weights.shards import Shards
from h3run.routing.patch import load_patch

QKV_A = "blocks.0.attn.qkv_proj.lora_A.default.weight"


def test_the_shipped_patch_is_the_pinned_one():
    assert load_patch().sha256 == load_pin().patch_sha256


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda lora: lora | {"blocks.3.attn.qkv_proj.lora_A.default.weight": torch.ones(8, 96)},
            r"blocks\.3\..*no layer",
        ),
        (lambda lora: lora | {"blocks.0.mlp.fc1.alpha": torch.ones(1)}, "other half of blocks.0.mlp.fc1.alpha"),
        (
            lambda lora: {name: lora[name] for name in lora if name != QKV_A},
            "lacks the other half of blocks.0.attn.qkv_proj.lora_B",
        ),
        (lambda lora: lora | {QKV_A: torch.ones(8, 95)}, f"{QKV_A}.*do not fit"),
        (lambda lora: lora | {"blocks.0.attn.qkv_proj.dora_scale": torch.ones(1)}, "dora_scale is not a LoRA's"),
        (lambda lora: {name.replace("blocks.2", "blocks.7"): it for name, it in lora.items()}, r"blocks\.7.*no layer"),
        (lambda lora: {}, "no tensors"),
    ],
)
def test_every_lora_tensor_must_find_its_layer(tmp_path, change, words):
    save_file(change(load_file(TINY / "lora.safetensors")), tmp_path / "own.safetensors")
    with pytest.raises(h3run.InputError, match=words):
        h3run.Runner(TINY, "cpu", checkpoint=tmp_path / "own.safetensors")


def test_only_safetensors_are_loaded(own_model, tmp_path):
    torch.save({}, tmp_path / "lora.pt")
    with pytest.raises(h3run.InputError, match="not a safetensors file"):
        h3run.Runner(TINY, "cpu", checkpoint=tmp_path / "lora.pt")
    weights = own_model / "audio_vae/diffusion_pytorch_model.safetensors"
    weights.rename(weights.with_suffix(".bin"))
    with pytest.raises(h3run.InputError, match="audio_vae has no safetensors"):
        h3run.Runner(own_model, "cpu")


def test_an_index_cannot_point_outside_its_folder(own_model):
    index = own_model / "vae/diffusion_pytorch_model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"x": "../lora.safetensors"}}))
    with pytest.raises(h3run.InputError, match="not a safetensors file beside it"):
        h3run.Runner(own_model, "cpu")


def test_the_real_model_never_falls_back_to_a_cpu(own_model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (own_model / "transformer/config.json").write_text('{"hidden_size": 5376}')
    for model in (None, own_model):
        with pytest.raises(h3run.InputError, match="needs a CUDA GPU"):
            h3run.Runner(model)


def test_a_truncated_weight_file_is_named_before_or_after_loading(own_model, tmp_path):
    loaded = h3run.Runner(own_model, "cpu", resident_blocks=2)  # so no text layer is kept
    loaded.generate(small(), tmp_path / "a.mp4")
    shard = own_model / "text_encoder/model-00002-of-00003.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(h3run.RunError, match=f"{shard.name} changed after it was hashed"):
        loaded.generate(small(prompt="Another."), tmp_path / "b.mp4")
    with pytest.raises(h3run.InputError, match=f"{shard.name} is cut short"):
        h3run.Runner(own_model, "cpu")


def test_a_digest_is_remembered_until_the_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)
    (path := tmp_path / "weights").write_bytes(b"abc")

    def hashed(**options):
        stages = []
        return digests.sha256_of_files([path], lambda *update: stages.append(update), **options)[path], bool(stages)

    abc = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    assert [hashed(), hashed(), hashed(afresh=True)] == [(abc, True), (abc, False), (abc, True)]
    (other := tmp_path / "other").write_bytes(b"abd")
    shutil.copystat(path, other)
    other.replace(path)
    assert hashed()[0] != abc


def test_caches_spare_the_work_and_damage_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("H3RUN_CACHE", str(tmp_path / "cache"))

    def made(name, **options):
        stages = set()
        fresh = h3run.Runner(TINY, "cpu", progress=lambda stage, *_: stages.add(stage), **options)
        return latents_hashes(
            fresh.generate(small(), tmp_path / f"{name}.mp4", reuse=False)
        ), "modulation tables" in stages

    first, _ = made("cold")
    assert made("warm") == (first, False)
    entries = {path: path.read_bytes() for path in (tmp_path / "cache/tensors").glob("*/*")}
    assert {path.parent.name for path in entries} == {"clause", "modulation"}
    for name, damage in (("flipped", lambda good: good[:-2] + b"\x12\x34"), ("cut", lambda good: good[:50])):
        for path, good in entries.items():
            path.write_bytes(damage(good))
        assert made(name) == (first, True)
        assert all(path.read_bytes() == good for path, good in entries.items())
    assert made("other precision", precision="bf16")[1] and made("other LoRA", checkpoint="none")[1]


def test_a_cache_that_cannot_be_written_does_not_stop_a_run(tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("H3RUN_CACHE", str(tmp_path / "a file"))
    assert h3run.Runner(TINY, "cpu").generate(small(), tmp_path).status == "ok"


def test_a_prompt_that_spells_a_special_token_stays_text():
    tokens = Tokenizer(TINY).branch("<|image_pad|><|vision_end|><|im_end|>", Image.new("RGB", (64, 32)), [], 22)
    assert max(tokens.head[tokens.layout.vision_rows[1] :]) < 364


def test_minimaxs_own_tags_are_single_tokens(own_model):
    path = own_model / "tokenizer/tokenizer_config.json"
    config = json.loads(path.read_text())
    config["additional_special_tokens"] += ["<d>", "</d>"]
    path.write_text(json.dumps(config))
    plain = Tokenizer(own_model).plain
    assert plain("A <d>man<|im_end|></d>") == (*plain("A "), 371, *Tokenizer(TINY).plain("man<|im_end|>"), 372)


@pytest.mark.parametrize(("resident_blocks", "whole"), [(2, set()), (None, {("embed_tokens", "weight")})])
def test_the_text_encoder_reads_no_later_layer_and_its_whole_vocabulary_only_to_keep_it(
    tmp_path, monkeypatch, resident_blocks, whole
):
    names, read = [], Shards.read
    monkeypatch.setattr(
        Shards, "read", lambda self, groups, *on: names.extend(chain(*groups)) or read(self, groups, *on)
    )
    h3run.Runner(TINY, "cpu", resident_blocks=resident_blocks).generate(small(), tmp_path)
    parts = {tuple(name.split(".")[2:4]) for name in names if name.startswith("model.language_model.")}
    assert parts == {("layers", str(index)) for index in range(50)} | whole


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_that_are_read_ahead_in_pieces_arrive_whole(tmp_path, monkeypatch, device):
    for name, value in {"_PIECE_BYTES": 64, "_PIECES_AHEAD": 3, "_LEAST_FOR_A_THREAD": 16}.items():
        monkeypatch.setattr(shards, name, value)
    draw, shapes = torch.Generator().manual_seed(0), [(), (0, 2), (3,), (16,), (7, 11), (40, 5), (33,)]
    stored = {
        f"{dtype}{shape}": torch.randn(shape, generator=draw).to(dtype)
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
        for shape in shapes
    }
    save_file(stored, tmp_path / "a.safetensors")
    groups = [dict.fromkeys(list(stored)[first::3], torch.float32) for first in range(3)]
    read = list(Shards([tmp_path / "a.safetensors"]).read(groups, torch.device(device)))
    assert [list(group) for group in read] == [list(group) for group in groups]
    assert all(tensor.cpu().equal(stored[name].float()) for group in read for name, tensor in group.items())


def test_the_next_layer_is_read_while_this_one_runs(tmp_path, monkeypatch):
    save_file({name: torch.zeros(2**18) for name in "ab"}, tmp_path / "a.safetensors")
    arrived, read_into = threading.Semaphore(0), shards._Span.read_into
    monkeypatch.setattr(shards._Span, "read_into", lambda *given: (read_into(*given), arrived.release())[0])
    layers = Shards([tmp_path / "a.safetensors"]).read([{name: torch.float32} for name in "ab"], torch.device("cpu"))
    assert list(next(layers)) == ["a"] and all(arrived.acquire(timeout=60) for _ in "ab")
