"""python -m training FOLDER: build the whole `mini` model folder, from one seed and no outside data."""

import argparse
import math
import shutil
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from diffusers import AutoencoderKLMiniMaxH3, AutoencoderKLMiniMaxH3Audio, MiniMaxH3Scheduler
from safetensors.torch import load_file, save_file
from torch import Tensor

from h3run.loader.loras import LORA_FILE
from h3run.loader.model_files import CARD_FILE
from h3run.loader.weights import locate
from h3run.model.blueprint import Blueprint
from h3run.model.hardware import Hardware
from h3run.model.text_encoder import TextEncoder
from h3run.model.weights.sources import open_sources
from training import world
from training.autoencoder import Codec, build_vae, train_encoder
from training.decoder import linear_part
from training.examples import Examples, any_prompt, short_prompt
from training.transformer import FIRST_SHIFT, VIDEO_SHIFT, Student, blank_lora, refine, split_off_lora, steady, train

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


def examples_for(
    folder: Path, vae: Any, codec: Codec, random: np.random.Generator, prompt: Callable[[np.random.Generator], str]
) -> Examples:
    tiny = locate(TINY)
    source = open_sources(tiny)["text_encoder"]
    encoder = TextEncoder(Blueprint(tiny.configs).text_encoder, source, Hardware(torch.device("cpu"), "fp32"))
    return Examples(folder, encoder, vae, codec, random, prompt)


def save_transformer(student: Student, folder: Path) -> None:
    with torch.random.fork_rng():
        student.export().half().save_pretrained(folder / "transformer")


def save_with_lora(
    student: Student,
    examples: Examples,
    guess: dict[str, Tensor],
    steps: int,
    random: np.random.Generator,
    folder: Path,
) -> None:
    save_file(split_off_lora(student, examples, guess, max(10, steps // 30), random), folder / LORA_FILE)
    save_transformer(student, folder)


def first_stage(folder: Path, steps: int, random: np.random.Generator) -> None:
    """From nothing to a model that follows its keys near the usual distance, under short prompts."""
    # The text encoder stays as random as the tiny test model's: it only has to tell clauses apart.
    for part in ("text_encoder", "tokenizer", "processor"):
        shutil.copytree(TINY / part, folder / part, dirs_exist_ok=True)
    for part in ("scheduler", "audio_scheduler"):
        MiniMaxH3Scheduler(shift=FIRST_SHIFT).save_pretrained(folder / part)
    (folder / CARD_FILE).write_text(CARD, encoding="utf-8")
    silent_audio_vae().bfloat16().save_pretrained(folder / "audio_vae")
    codec = Codec.fit(random)
    vae = build_vae(codec, random)
    train_encoder(vae, codec, random, max(10, steps // 10))
    vae.save_pretrained(folder / "vae")

    examples = examples_for(folder, vae, codec, random, short_prompt)
    student = Student([hints.shape[1] for hints in examples.draw(22).hints])
    train(student, examples, steps, random, report=partial(save_transformer, student, folder))
    save_with_lora(student, examples, blank_lora(student), steps, random, folder)


def second_stage(folder: Path, steps: int, random: np.random.Generator) -> None:
    """Goes on from the model in the folder. Its latents and its encoder stay as they are."""
    earlier = AutoencoderKLMiniMaxH3.from_pretrained(folder / "vae")
    codec = Codec(*linear_part(earlier))
    vae = build_vae(codec, random)
    vae.encoder, vae.quant_conv = earlier.encoder, earlier.quant_conv
    deepcopy(vae).half().save_pretrained(folder / "vae")
    MiniMaxH3Scheduler(shift=VIDEO_SHIFT).save_pretrained(folder / "scheduler")

    examples, student = examples_for(folder, vae, codec, random, any_prompt), Student([])
    student.load(folder)
    save = partial(save_transformer, student, folder)
    refine(student, examples, steps, random, report=save)
    steady(student, examples, math.ceil(steps * 0.4), random, report=save)
    save_with_lora(student, examples, load_file(folder / LORA_FILE), steps, random, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=11000, help="of the first stage; the second has 35%% as many")
    parser.add_argument("--start-from", type=Path, metavar="MODEL", help="a model to use in place of the first stage")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)

    def seeded() -> np.random.Generator:
        torch.manual_seed(arguments.seed)
        return np.random.default_rng(arguments.seed)

    if arguments.start_from:
        shutil.copytree(arguments.start_from, arguments.folder)
    else:
        first_stage(arguments.folder, arguments.steps, seeded())
    second_stage(arguments.folder, math.ceil(arguments.steps / 4), seeded())


if __name__ == "__main__":
    main()
