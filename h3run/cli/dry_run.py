"""h3run generate --dry-run"""

from pathlib import Path
from typing import TYPE_CHECKING

from h3run.cli.options import ModelFlags
from h3run.cli.output import in_flags, say, show, show_json
from h3run.errors import H3RunError
from h3run.loader.card import is_full_size
from h3run.progress import Progress
from h3run.resources import free_disk_bytes

if TYPE_CHECKING:
    from h3run.runner.dry_run import Needs
    from h3run.runner.runner import Runner


def runner_if_possible(flags: ModelFlags, progress: Progress) -> "Runner | None":
    """None on a machine that lacks the weights or a GPU, such as a cluster's login node."""
    from h3run.model.hardware import choose_hardware
    from h3run.model.profiles import DEFAULT_PROFILE, load_profile
    from h3run.routing.patch import DEFAULT_PATCH, load_patch
    from h3run.runner.runner import Runner

    try:
        return Runner(**flags.given(), progress=progress)
    except H3RunError as error:
        if not (is_full_size(flags.model) or (flags.device or "").lower().startswith("cuda")):
            raise
        # A mistake in one of these is a mistake on any machine.
        load_patch(flags.patch or DEFAULT_PATCH)
        choose_hardware("cpu", flags.precision, load_profile(flags.profile or DEFAULT_PROFILE))
        say(f"Finished videos and passes are counted too, since the model cannot be run here: {in_flags(str(error))}")
        return None


def show_needs(runs: int, needs: "Needs", attempts: int, folder: Path, as_json: bool) -> None:
    passes = f"{needs.passes:,} {'pass' if needs.passes == 1 else 'passes'}"
    disk = f"up to {_size(needs.disk_bytes)} of disk" if needs.disk_bytes else "no more disk"
    free = f"{_size(free_disk_bytes(folder))} is free at {folder.absolute()}"
    lines = [f"{runs:,} {'run' if runs == 1 else 'runs'}: {passes} still to make, and {disk}. {free}"]
    if attempts > 1:
        lines.append(f"That counts each pass's first attempt. One that fails is made up to {attempts} times in all.")
    (say if as_json else show)(*lines)
    if as_json:
        show_json({"runs": runs, "passes": needs.passes})


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
