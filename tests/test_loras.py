"""LoRAs in every trainer's layout, several at once, on any linear layer."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import (
    ON_TINY,
    OWNERS,
    TINY,
    needs_owners_files,
    one_pass,
    relative_error,
    request_for,
    small,
    tiny_parts,
    what_was_made,
    write_json,
)

import h3run
from benchmarks import layouts
from h3run.loader.folder import Configs
from h3run.model.blueprint import Blueprint
from h3run.model.weights.lora import Loras, LoraSource
from h3run.model.weights.shards import Shards

CPU, OWN = torch.device("cpu"), TINY / "lora.safetensors"
TRANSFORMER = Blueprint(Configs.of_diffusers(TINY)).transformer
LINEAR = {name: layer.weight.shape for name, layer in TRANSFORMER.named_modules() if isinstance(layer, torch.nn.Linear)}
RANK = 4


def changes(path):
    shards = Shards([path])
    loras = Loras([LoraSource("a", shards, header=shards.metadata)], TRANSFORMER)
    adapters = {layer: loras.adapter([layer], CPU, torch.float32) for layer in loras.layers}
    return {layer: adapter.up @ adapter.down for layer, adapter in adapters.items()}


def on_every_layer(seed):
    """By layer, B and A. A fused layer's three share their A."""
    draw, pairs = torch.Generator().manual_seed(seed), {}
    for name, (outputs, inputs) in LINEAR.items():
        down = (
            pairs[name[:-1] + "q"][1] if name.endswith(("to_k", "to_v")) else torch.randn(RANK, inputs, generator=draw)
        )
        pairs[name] = torch.randn(outputs, RANK, generator=draw) * 0.02, down
    return pairs


def saved(pairs, path, style):
    """With an alpha of 2, unless the style has nowhere to say so."""
    ups = {f"{name}.weight": up * (1 if style in ("diffusers", "diffsynth") else 2) for name, (up, _) in pairs.items()}
    downs = {name: down for name, (_, down) in pairs.items()}
    if style in ("comfy", "kohya", "diffsynth"):
        ups = layouts.in_original_names(ups, 2 if style == "diffsynth" else None)
        downs = {layouts.original_name(name.replace("to_q", "to_qkv")): down for name, down in downs.items()}
    tensors = {}
    for layer, up in ((name.removesuffix(".weight"), up) for name, up in ups.items()):
        prefix = {"comfy": "diffusion_model.", "diffusers": "transformer.", "peft header": "transformer."}.get(
            style, ""
        )
        stem = f"lora_unet_{layer.replace('.', '_')}" if style == "kohya" else prefix + layer
        halves = ("lora_down", "lora_up") if style == "kohya" else ("lora_A", "lora_B")
        infix = ".default" if style in ("peft", "diffsynth") else ""
        tensors |= {
            f"{stem}.{half}{infix}.weight": it.clone() for half, it in zip(halves, (downs[layer], up), strict=True)
        }
        if style in ("comfy", "kohya"):
            tensors[f"{stem}.alpha"] = torch.tensor(2.0)
    headers = {
        "peft": {"alpha": "2"},
        "peft header": {"lora_adapter_metadata": json.dumps({"transformer.lora_alpha": 2})},
    }
    save_file(tensors, path, headers.get(style, {"alpha": "64"} if style == "comfy" else None))
    return path


@pytest.mark.parametrize("style", ["diffusers", "peft", "peft header", "comfy", "kohya", "diffsynth"])
def test_every_layout_gives_the_same_change_to_every_layer(tmp_path, style):
    pairs = on_every_layer(0)
    found = changes(saved(pairs, tmp_path / "a.safetensors", style))
    assert found.keys() == pairs.keys()
    assert max(relative_error(found[layer], up @ down) for layer, (up, down) in pairs.items()) < 1e-6


def assert_same_changes(path, other):
    found, right = changes(path), changes(other)
    assert found.keys() == right.keys() and max(relative_error(found[layer], right[layer]) for layer in right) < 1e-6


def test_ss_network_alpha_counts_only_until_musubis_converter_has_folded_it_in(tmp_path):
    trained = saved(on_every_layer(0), tmp_path / "trained.safetensors", "kohya")
    save_file(
        {name: it for name, it in load_file(trained).items() if not name.endswith(".alpha")},
        tmp_path / "bare.safetensors",
        header := {"ss_network_alpha": "2", "ss_network_dim": str(RANK)},
    )
    assert_same_changes(tmp_path / "bare.safetensors", trained)

    renamed = load_file(saved(on_every_layer(0), tmp_path / "renamed.safetensors", "comfy"))
    folded = {name: it * (2 / RANK) ** 0.5 for name, it in renamed.items() if not name.endswith(".alpha")}
    save_file(folded, tmp_path / "converted.safetensors", header)
    assert_same_changes(tmp_path / "converted.safetensors", trained)


@pytest.mark.parametrize("is_gate_first", [True, False])
@pytest.mark.parametrize("style", ["diffusers", "comfy"])
def test_simpletuners_names_and_order_of_the_mlps_halves(tmp_path, style, is_gate_first):
    usual, tensors = saved(on_every_layer(0), tmp_path / "usual.safetensors", style), {}
    for name, values in load_file(usual).items():
        is_swapped = is_gate_first and "ff.net.0.proj.lora_B" in name
        theirs = name.replace("diffusion_model", "model.diffusion_model").replace("lora_A", "lora.down")
        tensors[theirs.replace("lora_B", "lora.up")] = torch.cat(values.chunk(2)[::-1]) if is_swapped else values
    header = {"lora_adapter_metadata": json.dumps({"transformer.swiglu_gate_first": is_gate_first})}
    save_file(tensors, tmp_path / "theirs.safetensors", header)
    assert_same_changes(tmp_path / "theirs.safetensors", usual)


@needs_owners_files
@pytest.mark.parametrize("name", ["comfy", "comfy-block-diagonal", "diffusers", "kohya", "peft"])
def test_the_five_loras_that_their_owners_code_made(runner, name):
    assert_same_changes(path := OWNERS / f"loras/{name}.safetensors", OWN)
    ours = one_pass(h3run.Runner(TINY, "cpu", checkpoint=path), small())
    assert relative_error(ours.video_latents, one_pass(runner, small()).video_latents) < 1e-5


def test_several_loras_with_strengths_give_what_merging_them_gives(runner, own_model, tmp_path):
    first, second = on_every_layer(1), on_every_layer(2)
    merged = tiny_parts()["transformer"]
    for pairs, strength in ((first, 0.5), (second, -0.25)):
        for layer, (up, down) in pairs.items():
            merged[f"{layer}.weight"] = merged[f"{layer}.weight"].float() + strength * up @ down
    layouts.write_shards(own_model / "transformer", merged, "")
    loras = [
        f"{saved(first, tmp_path / 'a:b.safetensors', 'comfy')}:0.5",
        (saved(second, tmp_path / "c.safetensors", "peft"), -0.25),
    ]

    without = one_pass(runner, small()).video_latents  # which leaves its modulation tables in the cache
    ours, right = (
        one_pass(it, small()) for it in (h3run.Runner(TINY, "cpu", loras=loras), h3run.Runner(own_model, "cpu"))
    )
    assert (
        relative_error(ours.video_latents, right.video_latents)
        < 1e-5
        < 0.01
        < relative_error(without, right.video_latents)
    )
    assert relative_error(ours.audio_latents, right.audio_latents) < 1e-5


def test_the_tables_cache_sees_a_lora_on_adaln_and_its_strength(tmp_path):
    path = saved(
        {name: it for name, it in on_every_layer(0).items() if "adaln" in name}, tmp_path / "a.safetensors", "peft"
    )
    made = [one_pass(h3run.Runner(TINY, "cpu", loras=loras), small()) for loras in ([], [path], [(path, 0.5)])]
    assert len({it.made.latents_sha256 for it in made}) == 3


def test_a_pass_that_is_cancelled_in_any_stage_leaves_nothing_for_the_next(tmp_path, monkeypatch):
    loras = [saved(on_every_layer(0), tmp_path / "a.safetensors", "peft")]
    right = what_was_made(one_pass(h3run.Runner(TINY, "cpu", loras=loras), small()))
    monkeypatch.setenv("H3RUN_CACHE", str(tmp_path / "empty"))
    runner = h3run.Runner(TINY, "cpu", loras=loras, resident_blocks=1)
    stages, tracebacks = (
        ["check kernels", "load model", "load blocks", "encode text", "modulation tables", "denoise"],
        [],
    )

    def cancelling(stage, done, total):
        if stages and (stage, done) == (stages[0], 1):
            raise h3run.Cancelled(stages.pop(0))

    while stages:
        with pytest.raises(h3run.Cancelled) as cancelled:
            one_pass(runner, small(), progress=cancelling)
        tracebacks.append(cancelled)  # as a notebook keeps them
    assert what_was_made(one_pass(runner, small())) == right


def test_loras_and_shifts_are_recorded_replayed_and_tell_videos_apart(cli, tmp_path):
    shutil.copy(OWN, "b.safetensors")
    request = ["generate", write_json(tmp_path / "t.json", small()), *ON_TINY]
    assert cli(*request, "--lora", "b.safetensors:0.5", "--lora", OWN, "--video-shift", 5).code == 0
    record = json.loads((tmp_path / "generated.run.json").read_text())
    assert [lora["strength"] for lora in record["build"]["loras"]] == [0.5, 1]
    assert (record["request"]["video_shift"], record["request"]["audio_shift"]) == (5, None)
    assert cli("replay", "generated.mp4", "--json").json["identical"]
    assert "differs in: loras, video_shift" in cli(*request).err
    assert "further LoRAs differ" in cli("replay", "generated.mp4", "--lora", OWN, "--overwrite").err


def test_a_shift_changes_its_own_schedule_alone(runner):
    usual, shifted = (request_for(it, small()).sigmas for it in (runner, h3run.Runner(TINY, "cpu", audio_shift=1)))
    assert shifted == (usual.video, (1, 0.5, 0))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--lora", "gone:0.5"], "'gone' is not a file"),
        (["--lora", f"{OWN}:nan"], "finite"),
        (["--video-shift", 0], "--video-shift must be above 0"),
    ],
)
def test_a_bad_lora_or_shift_is_refused(cli, tmp_path, flags, words):
    result = cli("generate", write_json(tmp_path / "t.json", small()), *ON_TINY, *flags)
    assert result.code == 2 and words in result.err


def test_h3_worlds_lora_merely_renamed_for_comfyui_is_refused(tmp_path):
    renamed = {f"diffusion_model.{name.replace('.default', '')}": it.half() for name, it in load_file(OWN).items()}
    save_file(renamed, path := tmp_path / "renamed.safetensors")
    with pytest.raises(h3run.InputError, match="H3-World's under other names"):
        h3run.Runner(TINY, "cpu", checkpoint=path)
