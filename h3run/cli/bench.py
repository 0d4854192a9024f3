"""h3run bench"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from h3run import limits
from h3run.cli import options
from h3run.cli.launching import take_place
from h3run.cli.output import show, show_json, table
from h3run.cli.progress import showing_progress
from h3run.errors import InputError
from h3run.schedule.grid import TRAINED_FRAMES

if TYPE_CHECKING:
    from h3run.machine.measurements import Benchmark, Measurement


def bench(
    methods: Annotated[str, typer.Option(help="What to time.", metavar="LIST")] = "baseline,exact,fp8,int8,fast",
    small: Annotated[bool, typer.Option("--small", help="Use mini's shapes, as a CPU always does.")] = False,
    model: Annotated[Literal["compact"] | None, typer.Option(help="Use the compact model's formats.")] = None,
    lora: Annotated[
        Literal["turbo"] | None, typer.Option(help="Add a LoRA of turbo's shape, and take 8 steps.")
    ] = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The prompt's length.")] = 18,
    varied_clauses: Annotated[bool, typer.Option("--varied-clauses", help="Another clause in every slot.")] = False,
    memory_cap: Annotated[
        float | None, typer.Option(min=1, help="Use only this much GPU memory.", metavar="GIB")
    ] = None,
    share_of: Annotated[
        str | None,
        typer.Option(help="Also time one process's share of a step split so many ways: 2,4,8.", metavar="LIST"),
    ] = None,
    num_frames: options.NumFrames = None,
    width: options.Width = None,
    height: options.Height = None,
    steps: options.Steps = None,
    cfg_scale: options.CfgScale = None,
    device: options.Device = None,
    gpus: options.Gpus = None,
    precision: options.Precision = None,
    resident_blocks: options.ResidentBlocks = None,
    as_json: options.Json = False,
) -> None:
    """Time the full-size model with random weights, beside upstream's method. Needs no download."""
    take_place(gpus)
    from h3run.machine.bench import Workload, run_benchmark

    fields = {"width": width, "height": height, "steps": steps, "cfg_scale": cfg_scale}
    shares_of = options.parse_numbers(share_of, "--share-of") if share_of else []
    if not all(2 <= processes <= limits.GPUS for processes in shares_of):
        raise InputError(f"--share-of takes numbers of processes from 2 to {limits.GPUS}")
    frames = num_frames or TRAINED_FRAMES
    workload = Workload(frames, prompt_tokens, varied_clauses, bool(model), bool(lora), fields, shares_of)
    names = list(dict.fromkeys(name.strip() for name in methods.split(",")))
    with showing_progress() as progress:
        result = run_benchmark(names, workload, progress, device, precision, small, resident_blocks, memory_cap)
    if as_json:
        show_json(result.model_dump(mode="json"))
    else:
        show(*_lines(result))
    raise typer.Exit(1 if result.failed else 0)


def _lines(result: "Benchmark") -> list[str]:
    def row(name: str, values: list[float | None], style: str = "{:.3f}") -> list[str]:
        return [name, *("-" if value is None else style.format(value) for value in values)]

    columns: dict[str, Measurement] = {}
    for name, method in result.methods.items():
        columns |= (
            {name: result.alone[name], f"{name} ×{result.processes}": method}
            if name in result.alone
            else {name: method}
        )
    methods, baseline = list(columns.values()), result.step_seconds.get("baseline")
    stages = dict.fromkeys(stage for method in reversed(methods) for stage in method.seconds if stage != "load")
    rows = [
        ["", *columns],
        ["kernel", *(method.kernel for method in methods)],
        row("step, s", [method.step_seconds for method in methods]),
        row("  against the baseline", [baseline and baseline / method.step_seconds for method in methods], "{:.2f}×"),
        row("  TFLOP/s", [method.tflops for method in methods], "{:.3g}"),
        row("first step, s", [method.first_step_seconds for method in methods]),
        row("steps timed", [method.evaluations for method in methods], "{}"),
        row("load, s", [method.load_seconds for method in methods]),
        *(row(f"{stage}, s", [method.seconds.get(stage) for method in methods]) for stage in stages),
        row("GPU GiB needed", [it.needed_gpu_bytes and it.needed_gpu_bytes / 2**30 for it in methods], "{:.1f}"),
        row("GPU GiB used", [it.peak_gpu_bytes and it.peak_gpu_bytes / 2**30 for it in methods], "{:.1f}"),
        row("velocity error", [method.velocity_error for method in methods], "{:.1e}"),
        row("latents error", [method.latents_error for method in methods], "{:.1e}"),
    ]
    size = "the full-size model" if result.full_size else "a small model, whose times say nothing about H3-World's,"
    return [
        f"{result.device}, {result.precision}, torch {result.torch}: {size} with random weights",
        f"{result.rows:,} rows, {result.steps} steps",
        "",
        *table(rows),
        "",
        *(f"{name}: {method.placement}" for name, method in columns.items() if method.placement),
        *_splitting(result),
        *(f"{name} was skipped: {reason}" for name, reason in result.skipped.items()),
        *(f"{name} failed: {reason}" for name, reason in result.failed.items()),
    ]


def _splitting(result: "Benchmark") -> Iterator[str]:
    for name, method in result.methods.items():
        alone = result.alone.get(name, method)
        if alone is not method:
            yield (
                f"{name}: {result.processes} processes are {alone.step_seconds / method.step_seconds:.2f} times as "
                f"fast as one, and each sends {method.exchanged_bytes / 1e6:,.1f} MB a step"
            )
        for share in alone.shares:
            yield (
                f"{name}: one of {share.processes} processes would compute for {share.step_seconds:.3f} s a step, "
                f"and send {share.exchanged_bytes / 1e6:,.1f} MB"
            )
