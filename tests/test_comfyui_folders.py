"""Finding the files in ComfyUI's folders, as people arrange them."""

import pytest

from h3run import InputError
from h3run.loader.loras import checkpoint_file, further_lora
from h3run.loader.model_files import find_model

FILES = {
    "transformer": "diffusion_models/minimax_h3_fl2va_bf16.safetensors",
    "text_encoder": "text_encoders/qwen3vl_32b_minimax_h3_bf16.safetensors",
    "vae": "vae/minimax_h3_video_vae_fp16.safetensors",
    "audio_vae": "vae/minimax_h3_audio_vae_fp32.safetensors",
}
EXTRA = """\
# Rename this to extra_model_paths.yaml. Gr\u00fc\u00dfe
a111:
    base_path: path/to/stable-diffusion-webui/
    vae: models/VAE
    upscale_models: |
        models/ESRGAN
emptied:
#    base_path: path/to/comfyui/
comfyui:
    base_path: ../disk/
    is_default: true
    unet: |
        checkpoints
        diffusion_models\x20
    clip: text_encoders  # the old name
    vae: vae/
"""
GGUF = b"GGUF\x03\0\0\0"


def filled(folder):
    for name in FILES.values():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(name.encode())
    return folder


def found(folder):
    """What each part's file holds, which is the name that it was written under."""
    return {part: path.read_text() for part, [path] in find_model(folder).parts.items()}


def test_linked_subfolders_are_followed_but_not_back_up(tmp_path):
    disk, models = filled(tmp_path / "mounts/disk"), tmp_path / "ComfyUI/models"
    (disk / "minimax_h3_another.safetensors").touch()
    for place in ("diffusion_models", "text_encoders", "vae"):
        (models / place).mkdir(parents=True)
        (models / place / "h3").symlink_to(disk / place)
        for name, target in {"here": ".", "up": "..", "circle": "circle", "back": models / place}.items():
            (models / place / name).symlink_to(target)
            (disk / place / name).symlink_to(target)
    assert found(models) == found(models.parent) == FILES


def test_a_link_to_a_subfolder_does_not_hide_the_folder_above_that(tmp_path):
    transformer = filled(tmp_path) / FILES["transformer"]
    (old := transformer.with_name("h3") / "old").mkdir(parents=True)
    transformer.rename(old.with_name(transformer.name))
    transformer.with_name("archive").symlink_to(old)
    assert found(tmp_path) == FILES


def test_a_file_that_is_reached_in_several_ways_is_one(tmp_path):
    transformer = filled(tmp_path) / FILES["transformer"]
    (tmp_path / "unet").symlink_to("diffusion_models")
    transformer.with_stem("minimax_h3_link").symlink_to(transformer)
    transformer.with_stem("minimax_h3_hard_link").hardlink_to(transformer)
    transformer.with_stem("minimax_h3_broken_link").symlink_to("gone")
    assert found(tmp_path) == FILES


def test_one_folder_may_serve_for_every_part(tmp_path):
    (tmp_path / "all").mkdir()
    for place in ("diffusion_models", "text_encoders", "vae"):
        (tmp_path / place).symlink_to("all")
    assert found(filled(tmp_path)) == FILES


@pytest.mark.parametrize(
    "content",
    [
        EXTRA.encode(),
        EXTRA.replace("\n", "\r\n").replace("../disk/", "..\\disk\\").encode("utf-8-sig"),
        EXTRA.encode("utf-16"),
        EXTRA.encode("cp1252"),
        EXTRA.replace("../disk/", "~/disk").encode(),
        EXTRA.replace("../disk/", "$HOME/disk").encode(),
        b"mine:\n  diffusion_models: [../disk/diffusion_models]\n  text_encoders: ../disk\n  vae: ../disk/vae",
    ],
    ids=["plain", "Windows", "UTF-16", "cp1252", "home", "variable", "no base"],
)
def test_extra_model_paths_as_people_save_it(tmp_path, monkeypatch, content):
    monkeypatch.setenv("HOME", str(filled(tmp_path / "disk").parent))
    (models := tmp_path / "ComfyUI/models").mkdir(parents=True)
    (models.parent / "extra_model_paths.yaml").write_bytes(content)
    assert found(models) == found(models.parent) == FILES


def test_comfyuis_own_folders_come_before_the_extra_ones(tmp_path):
    filled(tmp_path / "disk")
    own = filled(tmp_path / "ComfyUI/models") / FILES["vae"]
    own.write_text("own")
    (tmp_path / "ComfyUI/models" / FILES["transformer"]).rename(own.parents[1] / "diffusion_models/minimax_h3.gguf")
    (tmp_path / "ComfyUI/extra_model_paths.yaml").write_text(EXTRA, "utf-8")
    assert found(tmp_path / "ComfyUI") == FILES | {"vae": "own"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("comfyui:\n\tvae: vae", r"(?s)extra_model_paths.yaml: not valid YAML.*line 2"),
        ("base_path: /disk\nvae: vae", "must be indented under a name"),
        ("comfyui:\n  base_path: D:\\AI\n  unet: unet", "found no transformer .* nor in .*D:/AI/unet"),
        ("# all commented out", "found no transformer"),
    ],
)
def test_a_mistake_in_extra_model_paths_is_named(tmp_path, text, words):
    (tmp_path / "extra_model_paths.yaml").write_text(text)
    with pytest.raises(InputError, match=words):
        find_model(tmp_path)


def test_gguf_is_named_as_what_it_is_wherever_it_is_given(tmp_path):
    transformer = filled(tmp_path) / FILES["transformer"]
    (gguf := transformer.with_name("MiniMax-H3-Q4_K_M.gguf")).write_bytes(GGUF)
    assert found(tmp_path) == FILES

    (card := tmp_path / "card.toml").write_text(f"transformer = '{gguf}'")
    transformer.write_bytes(GGUF)
    for given in (gguf, card, tmp_path):
        with pytest.raises(InputError, match=r"is a GGUF file, which h3run does not read\. Use .* compact"):
            find_model(given)
    transformer.unlink()
    for refused in (
        lambda: find_model(tmp_path),
        lambda: further_lora(str(gguf), 1),
        lambda: checkpoint_file(tmp_path, gguf),
    ):
        with pytest.raises(InputError, match=r"Q4_K_M\.gguf is a GGUF file"):
            refused()
