import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support import REAL, TINY, latents_hashes, needs_real_configs, small

import h3run
from h3run.loader import digests
from h3run.loader.blueprint import Blueprint
from h3run.loader.folder import needed_files
from h3run.loader.hardware import Hardware, free_ram_bytes
from h3run.loader.lora import Lora
from h3run.loader.models import load_models
from h3run.loader.pin import load_pin
from h3run.loader.placement import GIB, choose_placement
from h3run.loader.profiles import load_profile
from h3run.machine.random_model import RandomTensors, random_model
from h3run.progress import silent
from h3run.routing.patch import load_patch
from h3run.runner.modulation import embed_times
from h3run.runner.sequence import Branch, Latents
from h3run.runner.tokens import Tokenizer

QKV_A = "blocks.0.attn.qkv_proj.lora_A.default.weight"
META = Hardware(torch.device("meta"), "bf16")


def test_the_shipped_patch_is_the_pinned_one():
    assert load_patch().sha256 == load_pin().patch_sha256


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda lora: lora | {"blocks.3.attn.qkv_proj.lora_A.default.weight": torch.ones(8, 96)},
            r"blocks\.3\..*no layer",
        ),
        (lambda lora: lora | {"blocks.0.mlp.fc1.alpha": torch.ones(1)}, "blocks.0.mlp.fc1.alpha has no layer"),
        (lambda lora: {name: lora[name] for name in lora if name != QKV_A}, f"lacks {QKV_A}"),
        (lambda lora: lora | {QKV_A: torch.ones(8, 95)}, f"{QKV_A}.*do not fit"),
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


def test_upstreams_folder_layout_is_named(tmp_path):
    (tmp_path / "FL2VA").mkdir()
    for folder in (tmp_path, tmp_path / "FL2VA"):
        with pytest.raises(h3run.InputError, match="FL2VA/ layout"):
            h3run.Runner(folder, "cpu")


def test_the_real_model_on_a_cpu_is_refused(own_model):
    (own_model / "transformer/config.json").write_text('{"hidden_size": 5376}')
    for model in (None, own_model):
        with pytest.raises(h3run.InputError, match="needs a CUDA GPU"):
            h3run.Runner(model, "cpu")


def test_a_truncated_weight_file_is_named_before_or_after_loading(own_model, tmp_path):
    loaded = h3run.Runner(own_model, "cpu")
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
        return latents_hashes(fresh.generate(small(), tmp_path / f"{name}.mp4")), "modulation tables" in stages

    first, _ = made("cold")
    assert made("warm") == (first, False)
    entries = {path: path.read_bytes() for path in (tmp_path / "cache/tensors").glob("*/*")}
    assert {path.parent.name for path in entries} == {"clause", "modulation"}
    for name, damage in (("flipped", lambda good: good[:-2] + b"\x12\x34"), ("cut", lambda good: good[:50])):
        for path, good in entries.items():
            path.write_bytes(damage(good))
        assert made(name) == (first, True)
        assert all(path.read_bytes() == good for path, good in entries.items())
    assert made("other precision", precision="bf16")[1]


def test_a_cache_that_cannot_be_written_does_not_stop_a_run(tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("H3RUN_CACHE", str(tmp_path / "a file"))
    assert h3run.Runner(TINY, "cpu").generate(small(), tmp_path).status == "ok"


def test_a_prompt_that_spells_a_special_token_stays_text():
    tokens = Tokenizer(TINY).branch("<|image_pad|><|vision_end|><|im_end|>", Image.new("RGB", (64, 32)), [], 22)
    assert tokens.head["input_ids"][0, tokens.layout.vision_rows[1] :].max() < 364


@pytest.fixture(scope="module")
def full_size():
    with random_model(full_size=True) as (folder, sources):
        blueprint = Blueprint(folder)
        yield folder, sources, blueprint.footprint(META, load_profile("exact"), blueprint.check(sources))


@pytest.mark.parametrize(("free_gib", "streams"), [(78, False), (44, True), (22, True)])
def test_the_full_size_model_is_placed_in_what_is_free(full_size, free_gib, streams):
    placement = choose_placement(full_size[2], 15_946, free_gib * GIB, 60 * GIB)
    assert bool(placement.streamed) == streams and placement.most_rows >= 15_946
    if streams:
        with pytest.raises(h3run.RunError, match="fewer --resident-blocks"):
            choose_placement(full_size[2], 15_946, free_gib * GIB, 60 * GIB, 51 - len(placement.streamed))


def test_too_little_memory_is_refused_with_the_amount_needed(full_size):
    with pytest.raises(h3run.RunError, match=r"too little GPU memory: 15,946 rows need 1\d\.\d GiB, and 8\.0"):
        choose_placement(full_size[2], 15_946, 8 * GIB, 60 * GIB)
    with pytest.raises(h3run.RunError, match=r"too little RAM: .* needs 3\d\.\d GiB, and 16\.0"):
        choose_placement(full_size[2], 15_946, 22 * GIB, 16 * GIB)


def test_processes_on_a_node_share_its_ram(monkeypatch):
    alone = free_ram_bytes()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert free_ram_bytes() < alone / 4


class EmptyTensors(RandomTensors):
    def read(self, dtypes, device):
        return {name: torch.empty(self.shapes[name], dtype=dtype, device=device) for name, dtype in dtypes.items()}


@pytest.mark.parametrize("profile", ["exact", "fp8"])
@torch.no_grad()
def test_the_full_size_model_loads_and_steps_on_the_meta_device(full_size, profile, monkeypatch):
    """Every shape and dtype of a real step, and the loader's estimate against the bytes that it really places."""
    folder, sources, _ = full_size
    monkeypatch.setattr("h3run.loader.models.choose_kernel", lambda *_: "masked")
    monkeypatch.setattr("h3run.loader.models.BlockStack", lambda blocks, *_: list(blocks))
    sources = {part: EmptyTensors(source.shapes) for part, source in sources.items()}
    blueprint, rules, profile = Blueprint(folder), load_patch().rules, load_profile(profile)
    lora = blueprint.check(sources)
    footprint = blueprint.footprint(META, profile, lora)
    placement = choose_placement(footprint, 15_946, 78 * GIB, 60 * GIB)
    models = load_models(blueprint, sources, lora, rules, META, profile, placement, silent)
    placed = [sum(parameter.nbytes for parameter in block.parameters()) for block in models.blocks]
    assert placed == pytest.approx(footprint.blocks, rel=0.002)

    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    clauses = ["the man walks forward, camera follows him"] * 37
    layout = replace(Tokenizer(folder).branch("A", Image.new("RGB", (832, 480)), clauses, 124).layout, head_rows=416)
    texts = [empty(416, 5120, dtype=torch.bfloat16), *[empty(8, 5120, dtype=torch.bfloat16)] * 37]
    noise = Latents(empty(1, 24, 37, 30, 52), empty(2, 32, 207))
    branch = Branch(models.transformer, layout, texts, empty(1, 24, 1, 30, 52), rules)
    tables, times = empty(2, 4, 6 * 5376, dtype=torch.bfloat16), embed_times(models.transformer, empty(1, 3))[0]
    velocity = branch.velocity(noise, models.blocks[3:5], tables, times)
    assert [(part.shape, part.dtype) for part in velocity] == [(part.shape, torch.float32) for part in noise]


@needs_real_configs
def test_the_real_tensor_names_and_shapes_fit_the_loader(full_size):
    blueprint = Blueprint(REAL)
    shapes = blueprint.shapes()
    indexes = {path.parent.name: json.loads(path.read_text()) for path in REAL.glob("*/*.index.json")}
    assert shapes["transformer"].keys() == indexes["transformer"]["weight_map"].keys()
    assert shapes["vae"].keys() == indexes["vae"]["weight_map"].keys()
    assert 4 * sum(map(math.prod, shapes["vae"].values())) == indexes["vae"]["metadata"]["total_size"]

    def size(name):
        return 4 if set(name.split(".")) & set(blueprint.transformer._keep_in_fp32_modules) else 2

    transformer_bytes = sum(math.prod(shape) * size(name) for name, shape in shapes["transformer"].items())
    assert transformer_bytes == indexes["transformer"]["metadata"]["total_size"]

    shards = indexes["text_encoder"]["weight_map"]
    needed = needed_files(REAL, ["text_encoder/model.safetensors.index.json"])
    assert {f"text_encoder/{shards[name]}" for name in shapes["text_encoder"]} == set(needed[:-1])
    assert set(shards.values()) - {name.split("/")[1] for name in needed} == {
        f"model-000{shard}-of-00014.safetensors" for shard in (12, 13)
    }
    assert {part: full_size[1][part].shapes for part in shapes} == shapes  # the benchmark's model is the real size


@needs_real_configs
def test_a_full_size_lora_of_208_tensors_fits():
    shapes = {}
    for block in [*(f"blocks.{index}" for index in range(50)), "token_refiner.blocks.0", "token_refiner.blocks.1"]:
        for layer, inputs, outputs in (("qkv_proj", 5376, 21504), ("out_proj", 7168, 5376)):
            shapes[f"{block}.attn.{layer}.lora_A.default.weight"] = (32, inputs)
            shapes[f"{block}.attn.{layer}.lora_B.default.weight"] = (outputs, 32)
    assert len(shapes) == 208 and Lora(RandomTensors(shapes), Blueprint(REAL).transformer).rank == 32
    header_bytes = load_pin().lora.size - 2 * sum(map(math.prod, shapes.values()))
    assert 0 < header_bytes < 30_000


@needs_real_configs
def test_the_real_tokenizer_gives_the_recipes_rows():
    prompt = "A man in a yellow floral shirt stands in a dim, multi-level concrete parking garage."
    tokenizer, image = Tokenizer(REAL), Image.new("RGB", (832, 480))
    assert tokenizer.branch(prompt, image, h3run.plan({"preset": "forward"}).clauses, 124).layout.rows == 15_946
    assert max(tokenizer.plain("<|image_pad|> <d> <|cutoff|>")) < 151_643
