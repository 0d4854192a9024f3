"""The full-size model's shapes and memory, on tensors that hold no values."""

import json
import math
import weakref
from dataclasses import replace

import pytest
import torch
from PIL import Image
from support import REAL, needs_real_configs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import h3run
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

META = Hardware(torch.device("meta"), "bf16")


class Allocations(TorchDispatchMode):
    """The bytes of the tensors made within it that are still alive, and the most that there were."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        def storages(values):
            return {value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)}

        result = operator(*args, **kwargs or {})
        self.alive |= {storage: storage.nbytes() for storage in storages(result) - storages((args, kwargs))}
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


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


@pytest.fixture(params=["exact", "fp8"])
def loaded(request, full_size, monkeypatch):
    """The loaded models, and the loader's estimate for them."""
    folder, sources, _ = full_size
    monkeypatch.setattr("h3run.loader.models.choose_kernel", lambda *_: "flash")
    monkeypatch.setattr("h3run.loader.models.BlockStack", lambda blocks, *_: list(blocks))
    monkeypatch.setattr("h3run.routing.merge.Reads.merge_into", lambda *_: None)  # on a GPU it allocates nothing
    sources = {part: EmptyTensors(source.shapes) for part, source in sources.items()}
    blueprint, profile = Blueprint(folder), load_profile(request.param)
    lora = blueprint.check(sources)
    footprint = blueprint.footprint(META, profile, lora)
    placement = choose_placement(footprint, 15_946, 78 * GIB, 60 * GIB)
    with torch.no_grad():
        yield load_models(blueprint, sources, lora, load_patch().rules, META, profile, placement, silent), footprint


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_weights_and_a_step_take_no_more_than_the_loader_expects(full_size, loaded):
    models, footprint = loaded
    placed = [sum(parameter.nbytes for parameter in block.parameters()) for block in models.blocks]
    assert placed == pytest.approx(footprint.blocks, rel=0.002)

    clauses = ["the man walks forward, camera follows him"] * 37
    tokens = Tokenizer(full_size[0]).branch("A", Image.new("RGB", (832, 480)), clauses, 124)
    layout = replace(tokens.layout, head_rows=416)
    texts = [empty(416, 5120, dtype=torch.bfloat16), *[empty(8, 5120, dtype=torch.bfloat16)] * 37]
    noise = Latents(empty(1, 24, 37, 30, 52), empty(2, 32, 207))
    tables, times = empty(2, 4, 6 * 5376, dtype=torch.bfloat16), embed_times(models.transformer, empty(1, 3))[0]
    with Allocations() as step:
        branch = Branch(models.transformer, layout, texts, empty(1, 24, 1, 30, 52), load_patch().rules)
        velocity = branch.velocity(noise, models.blocks[2:4], tables, times)
    assert [(part.shape, part.dtype) for part in velocity] == [(part.shape, torch.float32) for part in noise]
    assert 2 * GIB < step.peak < layout.rows * footprint.working_per_row
    assert sum(placed) + footprint.others + step.peak < 46 * GIB


@pytest.mark.parametrize("loaded", ["exact"], indirect=True)
def test_decoding_sound_leaves_nothing_on_the_device(loaded):
    with Allocations() as decoding:
        loaded[0].audio_vae.decode(empty(2, 32, 207))
    assert decoding.peak and not decoding.alive


def test_random_weights_take_only_their_own_memory():
    with Allocations() as drawing:
        RandomTensors({"matrix": (100, 200)}).read({"matrix": torch.bfloat16}, torch.device("cpu"))
    assert drawing.peak == 100 * 200 * 2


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
