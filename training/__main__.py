"""python -m training FOLDER: build the whole `mini` model folder, from one seed and no outside data."""

import argparse
import shutil
from pathlib import Path

import cv2
import numpy as np
import torch
from diffusers import AutoencoderKLMiniMaxH3Audio, MiniMaxH3Scheduler
from safetensors.torch import save_file

from h3run.loader.loras import LORA_FILE
from h3run.loader.model_files import CARD_FILE
from h3run.loader.weights import locate
from h3run.model.blueprint import Blueprint
from h3run.model.hardware import Hardware
from h3run.model.text_encoder import TextEncoder
from h3run.model.weights.sources import open_sources
from training import world
from training.autoencoder import Codec, build_vae
from training.examples import Examples
from training.transformer import SHIFT, Student, split_off_lora, train

TINY = Path(__file__).parent.parent / "tests/fixtures/tiny-h3"
NOTICE = "This is mini, a toy model, not H3-World. Its results say nothing about H3-World."
CARD = f"""notice = "{NOTICE}"

[defaults]
width = {world.WIDTH}
height = {world.HEIGHT}
steps = 6
"""


def silent_audio_vae() -> AutoencoderKLMiniMaxH3Audio:
    vae = AutoencoderKLMiniMaxH3Audio(
        encoder_dim=1,
        latent_dim=32,
        decoder_dim=128,
        resblock_kernel_sizes=(3,),
        resblock_dilation_sizes=((1,),),
        latents_mean=[0.0] * 32,
        latents_std=[1.0] * 32,
    )
    vae.decoder.conv_post.weight_g.detach().zero_()
    return vae


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=11000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    folder, steps = arguments.folder, arguments.steps
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    torch.manual_seed(arguments.seed)
    random = np.random.default_rng(arguments.seed)

    # The text encoder stays as random as the tiny test model's: it only has to tell clauses apart.
    for part in ("text_encoder", "tokenizer", "processor"):
        shutil.copytree(TINY / part, folder / part, dirs_exist_ok=True)
    for part in ("scheduler", "audio_scheduler"):
        MiniMaxH3Scheduler(shift=SHIFT).save_pretrained(folder / part)
    (folder / CARD_FILE).write_text(CARD, encoding="utf-8")
    silent_audio_vae().bfloat16().save_pretrained(folder / "audio_vae")
    codec = Codec(random)
    vae = build_vae(codec, random, encoder_steps=max(10, steps // 10))
    vae.save_pretrained(folder / "vae")

    tiny = locate(TINY)
    source = open_sources(tiny)["text_encoder"]
    encoder = TextEncoder(Blueprint(tiny.configs).text_encoder, source, Hardware(torch.device("cpu"), "fp32"))
    examples = Examples(folder, encoder, vae, codec, random)
    student = Student([hints.shape[1] for hints in examples.draw(22).hints])

    def save() -> None:
        with torch.random.fork_rng():
            student.export().half().save_pretrained(folder / "transformer")

    train(student, examples, steps, random, report=save)
    save_file(split_off_lora(student, examples, max(10, steps // 30), random), folder / LORA_FILE)
    save()


if __name__ == "__main__":
    main()
