"""What test_gpus.py runs under torchrun: `split.py SCENARIO FOLDER`, with one group of all the processes."""

import json
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from threading import Event

import torch
import typer
from safetensors.torch import load_file
from support import CASE_NAMES, CASES, TINY, relative_error, request_for, small

import h3run
from h3run.cli.launching import dismiss_group, take_place
from h3run.machine.random_model import random_weights
from h3run.model.model import Model
from h3run.model.profiles import load_profile
from h3run.model.vaes import Vaes
from h3run.model.weights import shards
from h3run.parallel.group import ALONE, Group
from h3run.routing import merge
from h3run.runner.distributed import distributed
from h3run.runner.one_pass import make_pass

BYTES_READ, EXCHANGE = [], Group.exchange
_read_into = shards._Span.read_into
shards._Span.read_into = lambda span, buffer: BYTES_READ.append(span.size) or _read_into(span, buffer)
Vaes.decode_audio = lambda self, latents: latents[:, 0].repeat_interleave(800, 1).numpy()


def bytes_read(model):
    total = sum(model.hardware.group.from_each(sum(BYTES_READ)))
    BYTES_READ.clear()
    return total


def break_the_second_process_merge(model):
    if model.hardware.group.rank == 1:
        merge.MERGES["batched"] = None


def swap_what_arrives(model):
    Group.exchange = lambda *arguments: EXCHANGE(*arguments).flip(0)


def deliver_zeros_to_the_second_process(model):
    Group.exchange = lambda group, *arguments: EXCHANGE(group, *arguments) * (group.rank == 0)


def shared_pages(model):
    """The bytes of shared RAM that the group has mapped, each page counted once."""
    rollup = Path("/proc/self/smaps_rollup").read_text()
    return sum(model.hardware.group.from_each(1024 * int(re.search(r"Pss_Shmem: +(\d+)", rollup)[1])))


def streamed_ram(runner, group):
    """What it grows by when every block of a wider model waits in RAM, against those blocks' size."""
    tiny, before = runner.model.description, distributed(shared_pages, runner.model)
    transformer = {**tiny.configs.parts["transformer"], "ffn_dim": 8192}
    configs = replace(tiny.configs, parts={**tiny.configs.parts, "transformer": transformer})
    wide = replace(tiny, configs=configs, sources=random_weights(configs)[0], loras=[], resident_blocks=0)
    model = Model(
        replace(wide, hardware=replace(tiny.hardware, group=group), cache=replace(tiny.cache, context="wide"))
    )
    distributed(make_pass, model, request=request_for(runner, small(steps=1)))
    grown = (distributed(shared_pages, runner.model) - before) / model.transformer.blocks.ram_bytes
    distributed(Model.unload, model)
    return grown


def refusal(work):
    try:
        work()
    except (h3run.H3RunError, h3run.Cancelled) as error:
        return f"{type(error).__name__}: {error}"


def two(folder):
    runner, found = h3run.Runner(TINY, "cpu"), {"errors": {}}
    for name in CASE_NAMES:
        own = h3run.Runner(TINY, "cpu", checkpoint="none") if name == "base-model" else runner
        run = own.generate(CASES / f"{name}.json", folder, save_latents=True)
        ours, theirs = (
            load_file(run.video.with_suffix(".latents.safetensors")),
            load_file(CASES / f"{name}.safetensors"),
        )
        found["errors"][name] = max(relative_error(ours[part], theirs[part]) for part in ("video", "audio"))
        expected = json.loads((CASES / f"{name}.expected.json").read_text())
        assert run.read_record().mask_sha256 == expected["mask_sha256"]
    found["processes"] = run.read_record().build.processes

    cancel = Event()
    found["cancelled"] = refusal(lambda: runner.render(small(), progress=lambda *_: cancel.set(), cancel=cancel))
    found["not finite"] = refusal(lambda: runner.render(small(cfg_scale=1e39)))
    distributed(bytes_read, runner.model)
    runner.render(small(prompt="Another prompt."))
    found["read for a new prompt"] = distributed(bytes_read, runner.model)

    found["read for a first pass"] = []
    for group in (ALONE, runner.model.hardware.group):
        hardware, cache = replace(runner.model.hardware, group=group), runner.model.description.cache
        model = Model(
            replace(runner.model.description, hardware=hardware, loras=[], cache=replace(cache, context=group.size))
        )
        distributed(bytes_read, runner.model)
        distributed(make_pass, model, request=request_for(runner, small()))
        found["read for a first pass"].append(distributed(bytes_read, runner.model))

    found["streamed RAM"] = [streamed_ram(runner, group) for group in (ALONE, runner.model.hardware.group)]
    try:
        runner.model.hardware.group.from_each(None)
    except RuntimeError as error:
        found["call out of step"] = str(error)

    distributed(break_the_second_process_merge, runner.model)
    found["merge"] = h3run.Runner(TINY, "cpu").render(small()).record.result.passes[0].kernels["merge"]
    runner = h3run.Runner(TINY, "cpu")
    distributed(swap_what_arrives, runner.model)
    found["wrong exchange"] = refusal(lambda: runner.render(small()))
    distributed(deliver_zeros_to_the_second_process, runner.model)
    found["zeros"] = refusal(lambda: h3run.Runner(TINY, "cpu").render(small()))
    return found


def uneven(folder):
    """Against one process, with 5 heads, and with fewer heads than processes."""
    runner, found = h3run.Runner(TINY, "cpu"), {}
    tiny = runner.model.description
    for heads, profile, resident, timeline in (
        (5, "exact", None, small(slots=["W", "J+F", ""] * 4, cfg_scale=2, prompt="A man and a dog.")),
        (2, "exact", 1, small(clauses=[], num_frames=22)),
        (5, "fp8", None, small(steps=1)),
    ):
        transformer = {**tiny.configs.parts["transformer"], "num_attention_heads": heads}
        configs = replace(tiny.configs, parts={**tiny.configs.parts, "transformer": transformer})
        sources, loras = random_weights(configs)
        settings = {"profile": load_profile(profile), "resident_blocks": resident}
        split = replace(
            tiny, configs=configs, sources=sources, loras=loras, cache=replace(tiny.cache, context=heads), **settings
        )
        alone = replace(split, hardware=replace(split.hardware, group=ALONE))
        ours, theirs = (
            distributed(make_pass, Model(it), request=request_for(runner, timeline)) for it in (split, alone)
        )
        found[f"{heads} heads, {profile}"] = {
            "rows": ours.made.probed[0].rows,
            "kernels": ours.made.probed[0].kernels,
            "latents": max(
                relative_error(getattr(ours, it), getattr(theirs, it)) for it in ("video_latents", "audio_latents")
            ),
            "frames": int((torch.tensor(ours.frames).int() - torch.tensor(theirs.frames)).abs().max()),
        }
    return found


if __name__ == "__main__":
    try:
        take_place(int(os.environ["WORLD_SIZE"]))
    except typer.Exit:
        sys.exit()
    print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]))))
    dismiss_group(0)
