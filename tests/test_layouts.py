"""The weight files that people have. Without the layouts that their owners' code made, those tests skip."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import (
    CASE_NAMES,
    CASES,
    DEVICES,
    OWNERS,
    REAL,
    TINY,
    needs_owners_files,
    needs_real_configs,
    one_pass,
    relative_error,
    small,
    tiny_parts,
    write_json,
)

import h3run
from benchmarks import layouts
from h3run.files import file_sha256
from h3run.loader.folder import Configs
from h3run.loader.pin import load_pin
from h3run.model.blueprint import Blueprint
from h3run.model.modulation import embed_times
from h3run.model.weights import renaming
from h3run.model.weights.comfy_quant import QuantizedShards
from h3run.model.weights.quantized import Quantized
from h3run.model.weights.shards import Shards
from h3run.model.weights.tensors import RandomTensors
from h3run.record.run_files import RunFiles

TOLERANCE = 3e-4
CPU, TRANSFORMER = torch.device("cpu"), "diffusion_models/minimax_h3_fl2va_bf16.safetensors"
BLOCK_LAYERS = r"^blocks.*(qkv_proj|out_proj|fc\d)"


def finished(folder):
    (folder / "h3run.toml").write_text(f"configs = {json.dumps(str(TINY))}")
    shutil.copyfile(TINY / "lora.safetensors", folder / "lora.safetensors")
    return folder


def comfyui(folder, **changes):
    parts = layouts.comfyui_parts(Configs.of_diffusers(TINY), tiny_parts())
    layouts.write_comfyui(parts | {part: change(parts[part]) for part, change in changes.items()}, folder)
    return finished(folder)


def fl2va(folder):
    layouts.write_fl2va(TINY, tiny_parts(), folder / "FL2VA")
    return finished(folder)


def owners(name, folder):
    shutil.copytree(OWNERS / name, place := folder / name, copy_function=shutil.copyfile)
    for path in (place, *place.rglob("*/")):
        path.chmod(0o755)
    for target, source in json.loads((OWNERS / "manifest.json").read_text())["copy_from_tiny_h3"].items():
        if target.startswith(name):
            (folder / target).parent.mkdir(exist_ok=True)
            shutil.copyfile(TINY / source, folder / target)
    return finished(place)


def case_error(runner, name):
    ours, theirs = one_pass(runner, CASES / f"{name}.json"), load_file(CASES / f"{name}.safetensors")
    frames = json.loads((CASES / f"{name}.expected.json").read_text())["frame_indices"]
    assert relative_error(ours.sound[:, :4000], theirs["waveform_start"]) < 0.01
    levels = (torch.from_numpy(ours.frames[frames]).int() - theirs["frames"]).abs().max()
    return max(
        relative_error(ours.video_latents, theirs["video"]), relative_error(ours.audio_latents, theirs["audio"])
    ), levels


@pytest.mark.parametrize(
    "make",
    [
        fl2va,
        comfyui,
        pytest.param(
            lambda folder: owners("FL2VA", folder), marks=[needs_owners_files, pytest.mark.slow], id="MiniMax's own"
        ),
        pytest.param(
            lambda folder: owners("comfy", folder), marks=[needs_owners_files, pytest.mark.slow], id="ComfyUI's own"
        ),
    ],
)
@pytest.mark.usefixtures("real_sound")
def test_every_packaging_computes_what_upstream_computes_in_place(tmp_path, make):
    model = make(tmp_path)
    before = set(tmp_path.rglob("*"))
    with_lora, without = h3run.Runner(model, "cpu"), h3run.Runner(model, "cpu", checkpoint="none")
    for name in (name for name in CASE_NAMES if "last-frame" not in name):
        error, levels = case_error(without if name == "base-model" else with_lora, name)
        assert error < TOLERANCE and levels <= 1, name
    assert set(tmp_path.rglob("*")) == before
    assert ("approximate" in (with_lora.build.model_notice or "")) == (model / "vae").is_dir()


@needs_owners_files
def test_comfyuis_own_files_differ_from_the_original_only_by_their_fp16_vae(own_model, tmp_path):
    """With a last frame and guidance, that rounding alone is 3.5e-4 from upstream."""
    for path in (own_model / "vae").glob("*.safetensors"):
        save_file({name: weight.half().float() for name, weight in load_file(path).items()}, path)
    (tmp_path / "comfy").mkdir()
    runners = h3run.Runner(owners("comfy", tmp_path / "comfy"), "cpu"), h3run.Runner(own_model, "cpu")
    theirs, rounded = (one_pass(runner, CASES / "last-frame-guided.json") for runner in runners)
    assert relative_error(theirs.video_latents, rounded.video_latents) < 1e-5
    assert relative_error(theirs.audio_latents, rounded.audio_latents) < 1e-5


@pytest.mark.parametrize("stacked_as_fl2va", [True, False])
def test_either_order_of_q_k_and_v_read_as_the_other_is_far_off(tmp_path, stacked_as_fl2va):
    stacked = comfyui(tmp_path / "comfy") / TRANSFORMER
    interleaved = fl2va(tmp_path / "minimax") / "FL2VA/transformer/a.safetensors"
    shutil.copyfile(*((stacked, interleaved) if stacked_as_fl2va else (interleaved, stacked)))
    runner = h3run.Runner(tmp_path / ("minimax" if stacked_as_fl2va else "comfy"), "cpu")
    assert (
        relative_error(
            one_pass(runner, CASES / "forward.json").video_latents, load_file(CASES / "forward.safetensors")["video"]
        )
        > 0.01
    )


def say_order(folder, order):
    (folder / "h3run.toml").write_text(f'configs = {json.dumps(str(TINY))}\nqkv_order = "{order}"')


def test_shards_merged_by_hand_are_refused_until_the_card_gives_their_order(runner, tmp_path, caching):
    folder = comfyui(tmp_path / "comfy")
    (folder / TRANSFORMER).unlink()
    merged = (folder / TRANSFORMER).with_stem("minimax_h3_fl2va")
    shutil.copyfile(fl2va(tmp_path / "minimax") / "FL2VA/transformer/a.safetensors", merged)
    with pytest.raises(h3run.InputError, match=r'minimax_h3_fl2va.safetensors: the order .* qkv_order = "interleaved"'):
        h3run.Runner(folder, "cpu")

    made = {}
    for order in ("stacked", "interleaved"):  # the wrong one first: the cache must not give its pass to the right one
        say_order(folder, order)
        made[order] = h3run.Runner(folder, "cpu").generate(small(), tmp_path / f"{order}.mp4", save_latents=True)
    wrong, ours = (load_file(RunFiles(run.video).latents)["video"] for run in made.values())
    right = one_pass(runner, small()).video_latents
    assert relative_error(ours, right) < TOLERANCE < 0.01 < relative_error(wrong, right)


@pytest.mark.parametrize("known", [True, False])
def test_a_renamed_file_of_comfyuis_is_known_by_its_hash(runner, tmp_path, monkeypatch, known):
    file = (comfyui(tmp_path) / TRANSFORMER).rename((tmp_path / TRANSFORMER).with_stem("minimax_h3_small"))
    pin, listed = load_pin(), {"size": file.stat().st_size} | ({"sha256": file_sha256(file)} if known else {})
    changed = pin.model_copy(update={"stacked": [pin.stacked[0].model_copy(update=listed)]})
    monkeypatch.setattr("h3run.loader.qkv_order.load_pin", lambda: changed)
    if known:
        ours, right = (one_pass(it, small()).video_latents for it in (h3run.Runner(tmp_path, "cpu"), runner))
        assert relative_error(ours, right) < TOLERANCE
    else:
        with pytest.raises(h3run.InputError, match="order of its q, k and v is not known"):
            h3run.Runner(tmp_path, "cpu")


def test_comfyuis_name_beside_minimaxs_config_settles_nothing(tmp_path):
    write_json(comfyui(tmp_path) / "diffusion_models/config.json", {"_class_name": "MiniMaxH3DiTModel"})
    with pytest.raises(h3run.InputError, match="ComfyUI's name, but MiniMax's config"):
        h3run.Runner(tmp_path, "cpu")


def test_minimaxs_names_in_the_diffusers_layout_need_an_order_too(runner, own_model, tmp_path):
    for path in own_model.glob("transformer/*.safetensors*"):
        path.unlink()
    shutil.copy(fl2va(tmp_path / "minimax") / "FL2VA/transformer/a.safetensors", own_model / "transformer")
    with pytest.raises(h3run.InputError, match="order of its q, k and v is not known"):
        h3run.Runner(own_model, "cpu")
    say_order(own_model, "interleaved")
    ours, right = (one_pass(it, small()).video_latents for it in (h3run.Runner(own_model, "cpu"), runner))
    assert (ours == right).all()


def test_fl2va_is_found_in_upstreams_checkout_and_a_card_may_mix_layouts(runner, tmp_path):
    inner = fl2va(tmp_path / "checkout/DiffSynth-Studio-h3-v2/models/MiniMax/MiniMax-H3")
    shutil.copyfile(inner / "h3run.toml", inner / "FL2VA/h3run.toml")
    comfyui(tmp_path / "comfy")
    (card := tmp_path / "comfy/mixed.toml").write_text(
        f"transformer = {json.dumps(str(inner / 'FL2VA/transformer'))}\nvae = {json.dumps(str(TINY / 'vae'))}\n"
        + (inner / "h3run.toml").read_text()
    )
    right = one_pass(runner, small()).video_latents
    for model in (tmp_path / "checkout", inner / "FL2VA", card):
        found = h3run.Runner(model, "cpu", checkpoint=TINY / "lora.safetensors")
        assert (one_pass(found, small()).video_latents == right).all()


def test_a_run_from_a_card_says_that_it_approximates_and_replays(cli, tmp_path):
    card = comfyui(tmp_path / "models") / "h3run.toml"
    made = cli("generate", write_json(tmp_path / "t.json", small()), "--model", card, "--device", "cpu")
    build = json.loads((tmp_path / "generated.run.json").read_text())["build"]
    assert "approximate" in made.err and "approximate" in build["model_notice"] and build["pinned"] is False
    assert cli("replay", "generated.mp4", "--json").json["identical"] and cli("verify", "generated.mp4").code == 0


def test_several_candidates_print_a_card_that_works(cli, tmp_path):
    folder = comfyui(tmp_path / "models")
    for name in ("minimax_h3_fl2va_pruned", "minimax_h3_ref2va"):
        (folder / TRANSFORMER).with_stem(name).write_bytes(b"")
    refused = cli("generate", write_json(tmp_path / "t.json", small()), "--model", folder)
    card = refused.err[refused.err.index("transformer = ") :]
    assert refused.code == 2 and '# transformer = "' in card and "ref2va" not in card
    (folder / "mine.toml").write_text(card + (folder / "h3run.toml").read_text())
    assert cli("generate", "t.json", "--model", folder / "mine.toml", "--device", "cpu").code == 0


def damaged(folder, change):
    tensors = layouts.quantised(load_file(folder / TRANSFORMER), BLOCK_LAYERS, "int8_tensorwise")
    change(tensors)
    save_file(tensors, folder / TRANSFORMER)


def mark(text):
    return {"blocks.1.mlp.fc1.comfy_quant": torch.tensor(list(text), dtype=torch.uint8)}


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: (folder / TRANSFORMER).write_bytes((folder / TRANSFORMER).read_bytes()[:-9]), "is cut short"),
        (
            lambda folder: (folder / TRANSFORMER).rename((folder / TRANSFORMER).with_stem("minimax_h3_ref2va")),
            "is Ref2VA",
        ),
        (lambda folder: shutil.copy(next(folder.glob("text_encoders/*")), folder / TRANSFORMER), "is another model"),
        (lambda folder: damaged(folder, lambda it: it.update(mark(b'{"format": "mxfp8"}'))), "format 'mxfp8'"),
        (lambda folder: damaged(folder, lambda it: it.update(mark(b'{"format": "nvfp4"}'))), "no matrix of such codes"),
        (lambda folder: damaged(folder, lambda it: it.update(mark(b"{"))), "cannot be read"),
        (
            lambda folder: damaged(folder, lambda it: it.pop("blocks.1.mlp.fc1.comfy_quant")),
            "does not say in which format",
        ),
        (lambda folder: damaged(folder, lambda it: it.pop("blocks.1.mlp.fc1.weight_scale")), "no weight_scale"),
    ],
)
def test_a_bad_file_is_named_before_anything_loads(tmp_path, damage, words):
    damage(comfyui(tmp_path))
    with pytest.raises(h3run.InputError, match=f"(?s)diffusion_models/minimax_h3.*{words}"):
        h3run.Runner(tmp_path, "cpu")


@pytest.mark.parametrize("how", ["its name", "its index", "its parent"])
def test_ref2va_is_refused(tmp_path, how):
    model = fl2va(tmp_path) / "FL2VA"
    if how == "its index":
        write_json(model / "model_index.json", {"_minimax_h3": {"partition": "ref2va"}})
    else:
        model = model.rename(tmp_path / "Ref2VA")
    with pytest.raises(h3run.InputError, match="is Ref2VA"):
        h3run.Runner(tmp_path if how == "its parent" else model, "cpu")


FORMS = [("int8_tensorwise", 0, 0.02), ("int8_tensorwise", 16, 0.02), ("float8_e4m3fn", 0, 0.05), ("nvfp4", 0, 0.15)]


@pytest.mark.parametrize(("form", "group", "rounding"), FORMS)
def test_a_quantised_matrix_is_near_its_original_with_its_format_in_the_header_too(tmp_path, form, group, rounding):
    matrix = torch.randn(144, 80, generator=torch.Generator().manual_seed(0))
    tensors = layouts.quantised({"a.weight": matrix}, "a", form, group)
    options = json.loads(bytes(tensors.pop("a.comfy_quant").tolist()))
    header = {
        "_quantization_metadata": json.dumps({"layers": {"a": {"format": options.pop("format"), "params": options}}})
    }
    save_file({name: values.clone() for name, values in tensors.items()}, tmp_path / "a.safetensors", header)
    source = QuantizedShards(Shards([tmp_path / "a.safetensors"]))
    expanded = next(source.read([{"a.weight": torch.float32}], CPU))["a.weight"].expanded(torch.float32)
    assert source.shapes == {"a.weight": (144, 80)} and 0 < relative_error(expanded, matrix) < rounding
    rows = torch.tensor([3, 140])
    assert torch.allclose(source.read_rows("a.weight", rows, torch.float32, CPU), expanded[rows], atol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("form", "group", "_"), FORMS)
def test_quantised_blocks_stay_small_and_give_their_expanded_weights_result(
    tmp_path, monkeypatch, device, form, group, _
):
    monkeypatch.setenv("H3RUN_DISABLE", "compiled")
    changes = {
        "transformer": lambda tensors: layouts.quantised(tensors, f"{BLOCK_LAYERS}|^blocks.*linear", form, group),
        "text_encoder": lambda tensors: layouts.quantised(tensors, r"layers\.[0-3]\..*_proj|embed_tokens", form, group),
    }
    if form == "nvfp4":  # whose rows come in sixteens, as the tiny vocabulary's do not
        changes["text_encoder"] = lambda tensors: layouts.quantised(tensors, r"layers\.[0-3]\..*_proj", form)
    stored = comfyui(tmp_path / "stored", **changes)

    def expanded(path):
        source = QuantizedShards(Shards([path]))
        [weights] = source.read([dict.fromkeys(source.shapes, torch.float32)], CPU)
        return lambda _: {
            name: it.expanded(torch.float32) if isinstance(it, Quantized) else it for name, it in weights.items()
        }

    plain = comfyui(
        tmp_path / "plain",
        transformer=expanded(stored / TRANSFORMER),
        text_encoder=expanded(next(stored.glob("text_enc*/*"))),
    )
    runners = [h3run.Runner(it, device, precision="fp32", resident_blocks=1) for it in (stored, plain)]
    ours, right = (one_pass(runner, small()).video_latents for runner in runners)
    assert relative_error(ours, right) < 1e-5
    for runner, size in zip(runners, (0.5 if form == "nvfp4" else 1, 4), strict=True):
        blocks = runner.model.transformer.module.transformer_blocks
        assert [block.ff.net[2].weight.nbytes for block in blocks] == [96 * 128 * size] * 3


@needs_owners_files
def test_the_twelve_layers_that_comfyui_quantised():
    source, expected = (
        QuantizedShards(Shards([OWNERS / "quantized-layers.safetensors"])),
        load_file(OWNERS / "quantized-layers.expected.safetensors"),
    )
    assert len(source.shapes) == 12
    for name in source.shapes:
        given, output = (expected[name.replace("weight", part)] for part in ("input", "output"))
        if name.startswith("embedding"):
            ours = source.read_rows(name, given[0], torch.float32, CPU)[None]
        else:
            ours = (
                given
                @ next(source.read([{name: torch.float32}], CPU))[name].expanded(torch.float32)[: output.shape[1]].T
            )
        assert relative_error(ours, output) < 1e-5, name


@pytest.mark.usefixtures("real_sound")
def test_a_pruned_model_interpolates_its_table_and_applies_no_silu(runner, tmp_path):
    """A table as wide as the time embedding, that holds what AdaLN would have been given, is the full model."""
    one_pass(runner, small())
    with torch.no_grad():
        table = torch.nn.functional.silu(embed_times(runner.model.transformer.module, torch.linspace(0, 1, 1025)))

    def pruned(tensors):
        return {name: it for name, it in tensors.items() if "time_embedder" not in name} | {"adaln_t_table": table}

    assert case_error(h3run.Runner(comfyui(tmp_path, transformer=pruned), "cpu"), "forward")[0] < TOLERANCE


@needs_owners_files
def test_the_pruned_model_that_diffsynth_ran(tmp_path):
    path = owners("comfy", tmp_path) / "diffusion_models/minimax_h3_fl2va_bf16.safetensors"
    tensors = {name: values for name, values in load_file(path).items() if "time_embedder" not in name}
    save_file(tensors | load_file(path.with_stem("pruned-overlay")), path)
    with (path.parents[1] / "h3run.toml").open("a") as card:  # DiffSynth had the VAE before it was rounded to fp16
        card.write(f"\nvae = {json.dumps(str(TINY / 'vae'))}")
    runner, theirs = (
        h3run.Runner(path.parents[1], "cpu", checkpoint="none"),
        load_file(OWNERS / "comfy/pruned.expected.safetensors"),
    )
    made = one_pass(runner, CASES / "base-model.json")
    assert relative_error(made.video_latents, theirs["base-model.video"]) < 1e-5
    assert relative_error(made.audio_latents, theirs["base-model.audio"]) < 1e-5
    embedded = embed_times(runner.model.transformer.module, theirs["timesteps"])
    assert relative_error(embedded, theirs["time_embedding"]) < 1e-6


@needs_real_configs
def test_every_real_name_and_shape_finds_its_place():
    configs, checkpoints = Configs.of_diffusers(REAL), json.loads((REAL / "real-shapes.json").read_text())
    rules = {
        "transformer": renaming.transformer_rule(configs.parts["transformer"], is_interleaved=True),
        "text_encoder": renaming.text_encoder_rule,
        "vae": renaming.vae_rule(configs.parts["vae"]),
        "audio_vae": lambda name, rows: {name: rows},
    }
    assert len(checkpoints) == 8
    for name, checkpoint in checkpoints.items():
        words = {"video_vae": "vae", "audio_vae": "audio_vae", "qwen": "text_encoder", "": "transformer"}
        part = next(part for word, part in words.items() if word in name)
        scales = ("comfy_quant", "weight_scale", "input_scale")
        stored = {tensor: tuple(shape) for tensor, shape in checkpoint["shapes"].items() if not tensor.endswith(scales)}
        ours = renaming.Renamed(RandomTensors(stored), rules[part]).shapes
        wanted = Blueprint(configs, {part: ours}).shapes()[part]
        unread = {tensor.split(".")[0] for tensor in ours.keys() - wanted.keys() - {"decoder.mask_token"}}
        assert wanted.items() <= ours.items() and unread <= {"encoder", "pre_block", "mean_proj", "logs_proj"}, name
        assert not unread or part == "audio_vae"


@needs_real_configs
def test_fl2vas_own_small_files_give_the_real_configs(tmp_path):
    for path in (*(REAL / "FL2VA").iterdir(), REAL / "text_encoder"):
        (tmp_path / path.name).symlink_to(path)
    ours, real = Configs.of_fl2va(tmp_path), Configs.of_diffusers(REAL)
    assert (ours.video_shift, ours.audio_shift) == (real.video_shift, real.audio_shift) == (12, 3)
    built = Blueprint(ours)
    for part in ("transformer", "vae", "audio_vae"):
        for name, value in real.parts[part].items():
            if not name.startswith("_"):
                same = json.loads(json.dumps(getattr(built, part).config[name]))
                assert same == (pytest.approx(value) if name.startswith("latents_") else value), name
