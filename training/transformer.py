"""Train `mini`'s transformer and LoRA, through the product's own forward pass and its plain masked attention."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import MiniMaxH3Transformer3DModel
from diffusers.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils import parametrize

from h3run.loader.loras import LORA_FILE
from h3run.model.modulation import block_table, embed_times, timesteps
from h3run.model.sequence import Branch, Latents
from h3run.model.transformer import TableLookup
from h3run.model.weights.lora import lora_layers, tensor_names
from h3run.routing.kernels import MASKED
from h3run.routing.patch import load_patch
from h3run.routing.processor import apply_patch
from h3run.schedule import grid
from training.examples import Example, Examples

FIRST_SHIFT = 3.0  # the audio keeps it
VIDEO_SHIFT = 12.0  # the keys decide the video, so it is best learned where there is little else to go by
CONFIG: dict[str, Any] = {
    "hidden_size": 192,
    "num_layers": 6,
    "num_refiner_layers": 1,
    "num_attention_heads": 2,
    "attention_head_dim": 64,
    "ffn_dim": 256,
    "text_dim": 32,
    "freq_dim": 16,
    "time_embed_hidden_dim": 32,
    "time_embed_dim": 8,
    "rope_freq_dim": 8,
    "rope_theta": 250.0,
}
_LORA_RANK = 8
_SLOTS_IN_A_STEP = 70


class Student(nn.Module):
    """The transformer, arranged as the loader arranges it, with a linear read-out for each block's hints."""

    def __init__(self, hint_widths: list[int]) -> None:
        super().__init__()
        self.rules = load_patch().rules
        self.transformer = MiniMaxH3Transformer3DModel(**CONFIG)
        blocks = self.transformer.transformer_blocks
        self.adaln = nn.ModuleList(block.adaln_proj for block in blocks)
        linears = [block.adaln_proj.linear for block in blocks]
        self.readouts = nn.ModuleList(nn.Linear(CONFIG["hidden_size"], width) for width in hint_widths)
        self.transformer.fuse_qkv_projections()
        apply_patch(self.transformer, [MASKED] * len(blocks))
        for block in blocks:
            block.adaln_proj = TableLookup()
        with torch.no_grad():
            for linear in linears:
                linear.weight.mul_(0.1)
                linear.bias.zero_().view(3, 6, -1)[:, [2, 5]] = 0.5  # the gates start half open
            for parameter in self.transformer.audio_proj_out.parameters():
                parameter.zero_()

    def losses(self, example: Example, sigma: float) -> Tensor:
        """The velocity's mean squared error, then each block's hints'."""
        return torch.stack([error.square().mean() for error in self.errors(example, sigma, sigma)])

    def errors(self, example: Example, sigma: float, audio_sigma: float) -> list[Tensor]:
        transformer, layout = self.transformer, example.layout
        noise, audio = torch.randn_like(example.video), torch.randn(2, 32, layout.audio_steps)
        noisy = Latents(sigma * noise + (1 - sigma) * example.video, audio)
        times = embed_times(transformer, timesteps(torch.tensor([sigma]), torch.tensor([audio_sigma])))
        tables: Any = [block_table(adaln, times)[0] for adaln in self.adaln]
        outputs: list[Tensor] = []

        def watched(block: nn.Module, *inputs: Any) -> Tensor:
            outputs.append(block(*inputs))
            return outputs[-1]

        blocks: Any = [partial(watched, block) for block in transformer.transformer_blocks]
        branch = Branch(transformer, layout, example.texts, example.first_frame, self.rules)
        routes, counts = branch.rows.routes, torch.ones(len(layout.groups))
        counts[0], counts[2] = layout.head_stride, layout.audio_stride
        routes.allowed = (routes.allowed * counts).log()  # a mask of floats is added to the attention's logits
        with torch.autocast("cpu", torch.bfloat16):
            velocity = branch.velocity(noisy, blocks, tables, times[0]).video
        errors = [velocity - (example.video - noise)]
        for readout, output, hints in zip(self.readouts, outputs, example.hints, strict=False):
            errors.append(readout(output[0, layout.static_rows : layout.dense_rows]) - hints)
        return errors

    def matrices(self) -> Iterator[nn.Parameter]:
        for block in (*self.transformer.transformer_blocks, *self.transformer.token_refiner.refiner_blocks):
            yield from (
                layer.weight
                for layer in (block.attn.to_qkv, block.attn.to_out[0], block.ff.net[0].proj, block.ff.net[2])
            )

    def load(self, folder: Path) -> None:
        """The inverse of `export`, with the folder's LoRA merged in."""
        tensors, lora = load_file(folder / "transformer" / SAFETENSORS_WEIGHTS_NAME), load_file(folder / LORA_FILE)
        for name in [name for name in tensors if name.endswith("to_q.weight")]:
            parts = [tensors.pop(name.replace("to_q", f"to_{part}")) for part in "qkv"]
            tensors[name.replace("to_q", "to_qkv")] = torch.cat(parts)
        for index, adaln in enumerate(self.adaln):
            prefix = f"transformer_blocks.{index}.adaln_proj."
            adaln.load_state_dict({name: tensors.pop(prefix + name) for name in adaln.state_dict()})
        for ours, (down, up) in _lora_parts(self, lora).items():
            tensors[f"{ours}.weight"] = tensors[f"{ours}.weight"] + up @ down
        self.transformer.load_state_dict(self.transformer.state_dict() | tensors)

    def export(self) -> MiniMaxH3Transformer3DModel:
        tensors = self.transformer.state_dict()
        for name in [name for name in tensors if name.endswith("to_qkv.weight")]:
            for part, weight in zip("qkv", tensors.pop(name).chunk(3), strict=True):
                tensors[name.replace("qkv", part)] = weight
        for index, adaln in enumerate(self.adaln):
            tensors |= adaln.state_dict(prefix=f"transformer_blocks.{index}.adaln_proj.")
        exported = MiniMaxH3Transformer3DModel(**CONFIG)
        exported.load_state_dict(tensors)
        return exported


def _lora_parts(student: Student, lora: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    """Each layer's down and up matrices, with the rows in the student's order."""
    parts = {}
    for ours, theirs, _, _ in lora_layers(student.transformer):
        down, up = (lora[name].float() for name in tensor_names(theirs))
        if theirs.endswith("qkv_proj"):
            up = up.unflatten(0, (CONFIG["num_attention_heads"], 3, -1)).transpose(0, 1).flatten(0, 2)
        parts[ours] = down, up
    return parts


def _sigmas(random: np.random.Generator, video_shift: float, pure_share: float) -> tuple[float, float]:
    """The video's and the audio's. In pure noise, only the keys and the first frame can tell what the video is."""
    level = 1.0 if random.random() < pure_share else random.uniform(0.02, 1)
    video, audio = (shift * level / (1 + (shift - 1) * level) for shift in (video_shift, FIRST_SHIFT))
    return video, audio


def _frames(random: np.random.Generator, progress: float) -> int:
    """Short clips first: they are cheap, and teach everything but long distances."""
    longest = min(7, 2 + int(progress * 20))
    if random.random() < 2 * progress - 0.3 and random.random() < 0.8:
        return grid.TRAINED_FRAMES
    return 5 + 17 * int(random.integers(1, longest + 1))


class _Optimizer:
    """Muon for the blocks' matrices, and AdamW for the rest."""

    def __init__(self, student: Student, scale: float, rate: Callable[[int], float]) -> None:
        self._parameters, matrices = list(student.parameters()), list(student.matrices())
        others = [parameter for parameter in self._parameters if all(parameter is not matrix for matrix in matrices)]
        optimizers = [
            torch.optim.Muon(matrices, lr=2.5e-3 * scale, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(others, lr=3e-3 * scale, betas=(0.9, 0.98), weight_decay=0, fused=True),
        ]
        self._rates = [torch.optim.lr_scheduler.LambdaLR(optimizer, rate) for optimizer in optimizers]

    def step(self) -> None:
        nn.utils.clip_grad_norm_(self._parameters, 1.0)
        for rate in self._rates:
            rate.optimizer.step()
            rate.optimizer.zero_grad()
            rate.step()


def train(
    student: Student, examples: Examples, steps: int, random: np.random.Generator, report: Callable[[], None]
) -> None:
    optimizer = _Optimizer(student, 1.0, lambda step: min((step + 1) / 50, 1.0, 1.3 * (1 - step / steps)))
    started, recent = time.monotonic(), []
    for step in range(steps):
        progress, slots = step / steps, 0
        hint_weight = min(1.0, max(0.1, 2 - 2.5 * progress))
        while slots < _SLOTS_IN_A_STEP * min(1, 0.4 + 2 * progress):
            full_audio = random.random() < (0.6 if progress > 0.9 else 0.08)
            example = examples.draw(_frames(random, progress), 1.0 if full_audio else 0.03)
            sigma = _sigmas(random, FIRST_SHIFT, pure_share=0.5)[0]
            losses = student.losses(example, sigma)
            (losses[0] + hint_weight * losses[1:].mean()).backward()
            slots += example.layout.slots
            if sigma == 1:
                recent.append(losses.detach())
        optimizer.step()
        if (step + 1) % 100 == 0:
            errors = " ".join(f"{loss:.3f}" for loss in torch.stack(recent).mean(0))
            print(f"step {step + 1}, {time.monotonic() - started:.0f} s: errors from pure noise {errors}", flush=True)
            recent = []
            report()


def _refining_rate(step: int, steps: int) -> float:
    return min((step + 1) / 30, 1.0, (1 - step / steps) / 0.7)


def refine(
    student: Student, examples: Examples, steps: int, random: np.random.Generator, report: Callable[[], None]
) -> None:
    """Go on with ordinary play from any distance, under any prompt and all the audio rows."""
    optimizer = _Optimizer(student, 0.3, lambda step: _refining_rate(step, steps))
    started, recent = time.monotonic(), []
    for step in range(steps):
        slots = 0
        while slots < _SLOTS_IN_A_STEP * 0.7:
            example = examples.draw_play(_frames(random, 1.0), is_sampled=random.random() > 0.02)
            error = student.errors(example, *_sigmas(random, VIDEO_SHIFT, pure_share=0.1))[0]
            # Each slot's root mean square, so that the far views' large errors do not drown the near ones'.
            by_slot = error.square().mean((0, 1, 3, 4)).sqrt()
            (by_slot.sum() / _SLOTS_IN_A_STEP).backward()
            slots += len(by_slot)
            recent.append(by_slot.detach())
        optimizer.step()
        if (step + 1) % 100 == 0:
            median = torch.cat(recent).median()
            print(
                f"step {step + 1}, {time.monotonic() - started:.0f} s: a slot's median error {median:.3f}", flush=True
            )
            recent = []
            report()


def steady(
    student: Student, examples: Examples, steps: int, random: np.random.Generator, report: Callable[[], None]
) -> None:
    """Go on with a loss on the camera's speed: a wobble that hides slow walking costs very little in the latents."""
    optimizer = _Optimizer(student, 0.12, lambda step: min((step + 1) / 20, 1 - step / steps))
    recent = []
    for step in range(steps):
        for _ in range(2):
            example = examples.draw_play(grid.TRAINED_FRAMES, spread=1.0 if random.random() < 0.25 else 0.55)
            error = student.errors(example, *_sigmas(random, VIDEO_SHIFT, pure_share=0.1))[0][0].transpose(0, 1)
            camera = (example.camera_readout @ error.flatten(1)[..., None])[..., 0] / torch.tensor([3, 3, 0.02])
            wobble = (camera[3:] - camera[:-3]).tanh()  # bounded, since the read-out holds only for small errors
            losses = error.square().mean((1, 2, 3)).sqrt().mean(), (wobble.square() + 0.01).sqrt().mean()
            (losses[0] + 0.5 * losses[1]).backward()
            recent.append(torch.stack(losses).detach())
        optimizer.step()
        if (step + 1) % 100 == 0:
            error, wobble = torch.stack(recent).mean(0)
            print(f"step {step + 1}: error {error:.3f}, wobble {wobble:.3f}", flush=True)
            recent = []
            report()


class _WithoutLora(nn.Module):
    def __init__(self, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.down, self.up = nn.Parameter(down), nn.Parameter(up)

    def forward(self, weight: Tensor) -> Tensor:
        return weight - self.up @ self.down


def blank_lora(student: Student) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for _, theirs, inputs, outputs in lora_layers(student.transformer):
        down, up = torch.randn(_LORA_RANK, inputs) * inputs**-0.5, torch.zeros(outputs, _LORA_RANK)
        tensors |= zip(tensor_names(theirs), (down, up), strict=True)
    return tensors


def split_off_lora(
    student: Student, examples: Examples, guess: dict[str, Tensor], steps: int, random: np.random.Generator
) -> dict[str, Tensor]:
    """Take out a low-rank part without which the model ignores its clauses. Base plus LoRA stays as it was."""
    student.requires_grad_(False)
    parts, guessed = {}, _lora_parts(student, guess)
    for ours, theirs, _, _ in lora_layers(student.transformer):
        layer = student.transformer.get_submodule(ours)
        parts[theirs] = layer, _WithoutLora(*guessed[ours])
        parametrize.register_parametrization(layer, "weight", parts[theirs][1])
    optimizer = torch.optim.Adam([parameter for _, part in parts.values() for parameter in part.parameters()])
    rate = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for _ in range(steps):
        example = examples.draw_play(_frames(random, 1.0), obeyed=False)
        student.errors(example, *_sigmas(random, VIDEO_SHIFT, pure_share=0.1))[0].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        rate.step()

    tensors: dict[str, Tensor] = {}
    for name, (layer, part) in parts.items():
        parametrize.remove_parametrizations(layer, "weight")
        up = part.up.detach()
        if name.endswith("qkv_proj"):  # the released LoRA's rows go head by head
            up = up.unflatten(0, (3, CONFIG["num_attention_heads"], -1)).transpose(0, 1).flatten(0, 2)
        tensors |= zip(tensor_names(name), (part.down.detach().half(), up.contiguous().half()), strict=True)
    return tensors
