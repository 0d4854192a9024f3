"""The full-size model's shapes and memory, on tensors that hold no values."""

import json
import math
import weakref
from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch
from PIL import Image
from support import REAL, needs_real_configs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoTokenizer

import h3run
from h3run.loader.folder import Configs, needed_files
from h3run.loader.pin import load_pin
from h3run.machine.capacity import full_size_footprint
from h3run.machine.random_model import random_configs, random_weights
from h3run.model import hardware
from h3run.model.blueprint import Blueprint
from h3run.model.hardware import Hardware
from h3run.model.memory.placement import GIB, Demand, Memory, choose_placement
from h3run.model.model import Description, Model
from h3run.model.modulation import embed_times
from h3run.model.profiles import load_profile
from h3run.model.sequence import Branch, Latents
from h3run.model.tokens import Tokenizer
from h3run.model.weights.lora import Loras, LoraSource
from h3run.model.weights.tensors import RandomTensors
from h3run.parallel.group import FakeGroup
from h3run.progress import silent
from h3run.routing import merge
from h3run.routing.layout import Layout
from h3run.routing.patch import load_patch

LAYOUT = Layout(416, (6, 398), (8,) * 37, slots=37, rows_high=15, rows_wide=26, audio_steps=207)
CLIP = Demand(rows=15_946, steps=50)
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
    configs = random_configs(full_size=True)
    on_a_gpu = Hardware(torch.device("cuda"), "bf16")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Hardware, "matmuls_for", lambda *_: [])
        exact, compact = (full_size_footprint(it, on_a_gpu, load_profile("exact")) for it in (False, True))
    return configs, random_weights(configs)[0], exact, compact


def placed(full_size, gpu_gib, ram_gib, counts=range(51)):
    return choose_placement(full_size[2], CLIP, Memory(gpu_gib and gpu_gib * GIB, ram_gib * GIB), counts)


@pytest.mark.parametrize(
    ("gpu_gib", "ram_gib", "expected"),
    [
        (78, 60, "50 of 50 blocks resident, and 28 of 50 text encoder layers"),
        (44, 60, "42 of 50 blocks resident, 8 streamed"),
        (22, 60, "12 of 50 blocks resident, 38 streamed"),
        (22, 16, "11 of 50 blocks resident, 15 streamed, 24 streamed from their files"),
        (22, 4, "13 of 50 blocks resident, 37 streamed from their files"),
        (11, 60, "3 of 50 blocks resident, 47 streamed, and the decoder from its files"),
    ],
)
def test_the_full_size_model_is_placed_in_what_is_free(full_size, gpu_gib, ram_gib, expected):
    placement = placed(full_size, gpu_gib, ram_gib)
    assert str(placement) == expected and min(placement.spare(CLIP)) >= 0
    streamed = sorted(placement.from_ram + placement.from_files)
    assert all(b - a > 1 for a, b in pairwise(streamed)) or len(streamed) > 12


def test_the_compact_model_fits_a_small_card_and_host(full_size):
    placement = choose_placement(full_size[3], CLIP, Memory(14 * GIB, 24 * GIB), range(51))
    assert not placement.from_files and not placement.decoder_from_files and sum(full_size[3].blocks) < 20e9


def test_the_compact_text_encoder_stays_whole_on_48_gb_and_never_costs_a_block(full_size):
    def compact(gib, counts=range(51)):
        return choose_placement(full_size[3], CLIP, Memory(int(gib * GIB), 30 * GIB), counts)

    assert str(compact(44)) == "50 of 50 blocks resident, and the text encoder too"  # what an L40S has free
    assert [compact(gib).resident == 50 for gib in (29, 30)] == [False, True] and compact(30).text_layers == 0
    assert 0 < compact(40).text_layers < 50 and compact(78, [49]).text_layers == 0


def test_eight_small_cards_stream_from_about_the_ram_of_one(full_size, monkeypatch):
    def ram_used(processes):
        cards = Hardware(torch.device("cuda"), "bf16", FakeGroup(0, processes))
        footprint = full_size_footprint(False, cards, load_profile("exact"))
        placement = choose_placement(footprint, CLIP, Memory(22 * GIB, 128 * GIB), range(51))
        assert placement.from_ram and not placement.from_files
        return 128 * GIB - placement.spare(CLIP).ram

    monkeypatch.setattr(Hardware, "matmuls_for", lambda *_: [])
    assert ram_used(8) < 1.3 * ram_used(1)


def test_too_little_memory_is_refused_with_the_amount_needed(full_size):
    with pytest.raises(h3run.RunError, match=r"too little GPU memory: 15,946 rows need \d\.\d GiB, and 6\.0"):
        placed(full_size, 6, 60)
    with pytest.raises(h3run.RunError, match="lower `resident_blocks`"):
        placed(full_size, 22, 60, [30])
    with pytest.raises(h3run.RunError, match=r"too little RAM: .* need 2\.\d GiB, and 1\.0"):
        placed(full_size, 22, 1)


@pytest.fixture(params=["exact", "fp8", "int8", "compact exact", "compact int8", "turbo fp8"])
def loaded(request, full_size, monkeypatch):
    """The loaded model, and its own estimate of its memory."""
    configs, words = full_size[0], request.param.split()
    sources, loras = random_weights(configs, "compact" in words, "turbo" in words)
    monkeypatch.setattr(RandomTensors, "_draw", lambda self, name, dtype, _: empty(*self.shapes[name], dtype=dtype))
    monkeypatch.setattr("h3run.model.kernels.exact_kernels", lambda *_: ["flash"])
    monkeypatch.setattr("h3run.model.kernels.Kernels.settle", lambda *_: None)
    monkeypatch.setattr("h3run.model.checks.check_attention", lambda *_: None)
    monkeypatch.setattr(hardware, "free_ram_bytes", lambda: 78 * GIB)
    monkeypatch.setitem(merge.MERGES, "plain", lambda *_: None)  # on a GPU the merge allocates nothing
    model = Model(Description(configs, sources, loras, load_patch().rules, META, load_profile(words[-1]), None))
    with torch.no_grad():
        model.load(LAYOUT, CLIP.steps, [], silent)
        yield model, model.placement.footprint


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_weights_and_a_step_take_no_more_than_the_loader_expects(full_size, loaded):
    model, footprint = loaded
    transformer, blocks = model.transformer.module, list(model.transformer.blocks)
    sizes = [sum(parameter.nbytes for parameter in block.parameters()) for block in blocks]
    assert sizes == pytest.approx(footprint.blocks, rel=0.002)

    texts = [empty(416, 5120, dtype=torch.bfloat16), *[empty(8, 5120, dtype=torch.bfloat16)] * 37]
    noise = Latents(empty(1, 24, 37, 30, 52), empty(2, 32, 207))
    tables, times = empty(2, 4, 6 * 5376, dtype=torch.bfloat16), embed_times(transformer, empty(1, 3))[0]
    with Allocations() as step:
        branch = Branch(transformer, LAYOUT, texts, empty(1, 24, 1, 30, 52), load_patch().rules)
        velocity = branch.velocity(noise, blocks[3:5], tables, times)
    assert [(part.shape, part.dtype) for part in velocity] == [(part.shape, torch.float32) for part in noise]
    assert 2 * GIB < step.peak < LAYOUT.rows * footprint.working_per_row
    assert sum(sizes) + footprint.others + full_size[2].decoder + step.peak < 46 * GIB


@pytest.mark.parametrize("loaded", ["exact"], indirect=True)
@pytest.mark.parametrize(("processes", "gigabytes_a_step"), [(2, 11.4), (8, 5.0)])
def test_a_share_of_a_step_fits_its_estimate_beside_the_text_encoder(loaded, monkeypatch, processes, gigabytes_a_step):
    transformer, blocks, group = (
        loaded[0].transformer.module,
        list(loaded[0].transformer.blocks),
        FakeGroup(0, processes),
    )
    monkeypatch.setattr(Hardware, "matmuls_for", lambda *_: [])
    footprint = full_size_footprint(False, Hardware(torch.device("cuda"), "bf16", group), load_profile("exact"))
    placements = [choose_placement(footprint, CLIP, Memory(gib * GIB, 60 * GIB), range(51)) for gib in (77, 44)]
    assert [placement.keeps_vocabulary for placement in placements] == [True, False]

    texts = [empty(416, 5120, dtype=torch.bfloat16), *[empty(8, 5120, dtype=torch.bfloat16)] * 37]
    noise = Latents(empty(1, 24, 37, 30, 52), empty(2, 32, 207))
    tables, times = empty(1, 4, 6 * 5376, dtype=torch.bfloat16), embed_times(transformer, empty(1, 3))[0]
    with Allocations() as step:
        branch = Branch(transformer, LAYOUT, texts, empty(1, 24, 1, 30, 52), load_patch().rules, group=group)
        branch.velocity(noise, blocks[:1], tables, times)
    assert step.peak < LAYOUT.rows * footprint.working_per_row
    assert 50 * group.exchanged_bytes / 1e9 == pytest.approx(gigabytes_a_step, abs=0.05)


@pytest.mark.parametrize("loaded", ["exact"], indirect=True)
def test_a_decoder_in_its_files_holds_every_tile_within_the_working_room(loaded, monkeypatch):
    vaes, footprint = loaded[0].vaes, loaded[1]
    monkeypatch.setattr(vaes, "_autocast", nullcontext)
    monkeypatch.setattr("h3run.model.vaes._bytes", lambda clip: clip.shape[2])
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda query, **_: torch.empty_like(query))
    del vaes._blocks._blocks[2:], vaes._blocks._homes[2:]
    peaks = []
    for from_files in (False, True):
        vaes.place_decoder(from_files)
        with Allocations() as decoding:
            assert sum(vaes.decode_video(empty(1, 24, 37, 30, 52), "eager")) == 124
        peaks.append(decoding.peak)
    # All is in float32 here. A card decodes in fp16, but for the hidden states, which are what the files add.
    hidden_states = peaks[1] - peaks[0]
    assert GIB < hidden_states < footprint.working(LAYOUT.rows) - GIB - peaks[0] / 2


@pytest.mark.parametrize("loaded", ["exact"], indirect=True)
def test_decoding_sound_leaves_nothing_on_the_device(loaded, monkeypatch):
    monkeypatch.setattr("h3run.model.vaes.require_finite", lambda *_: None)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda _: torch.zeros(0))
    with Allocations() as decoding:
        loaded[0].vaes.decode_audio(empty(2, 32, 207))
    assert decoding.peak and not sum(decoding.alive.values())


def test_random_weights_take_only_their_own_memory():
    with Allocations() as drawing:
        next(RandomTensors({"matrix": (100, 200)}).read([{"matrix": torch.bfloat16}], torch.device("cpu")))
    assert drawing.peak == 100 * 200 * 2


@needs_real_configs
def test_the_real_tensor_names_and_shapes_fit_the_loader(full_size):
    blueprint = Blueprint(Configs.of_diffusers(REAL))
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
    loras = Loras([LoraSource("pinned", RandomTensors(shapes))], Blueprint(Configs.of_diffusers(REAL)).transformer)
    assert len(shapes) == 208 and len(loras.layers) == 208 and loras.rank(loras.layers[:1]) == 32
    header_bytes = load_pin().lora.size - 2 * sum(map(math.prod, shapes.values()))
    assert 0 < header_bytes < 30_000


@needs_real_configs
def test_the_real_tokenizer_gives_the_recipes_rows():
    prompt = "A man in a yellow floral shirt stands in a dim, multi-level concrete parking garage."
    tokenizer, image = Tokenizer(REAL), Image.new("RGB", (832, 480))
    assert tokenizer.branch(prompt, image, h3run.plan({"preset": "forward"}).clauses, 124).layout.rows == 15_946
    assert max(tokenizer.plain("<|image_pad|> <|im_start|> <|endoftext|>")) < 151_643
    speech = tokenizer.plain("He says: <d>[English] Mind the step.</d>")
    assert (len(speech), speech[4], speech[-1]) == (13, 151_669, 151_670)
    tags = "<d></d><|cutoff|><|lyrics_start|><|lyrics_end|><|caption_start|><|caption_end|>"
    assert tokenizer.plain(tags) == tuple(range(151_669, 151_676))
    assert speech == tuple(
        AutoTokenizer.from_pretrained(REAL / "tokenizer")("He says: <d>[English] Mind the step.</d>").input_ids
    )
