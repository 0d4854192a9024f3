"""--gpus: start the processes that share each run, and see that none outlives the others."""

import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import typer

from h3run import limits
from h3run.cli.output import in_flags, say
from h3run.cli.stopping import say_stopped
from h3run.errors import InputError, RunError
from h3run.files import scratch_folder
from h3run.parallel.processes import GROUP_SIZE, HAS_SPEAKER, MEETING_FOLDER, Processes, is_gone
from h3run.progress import log

_BROKEN = 75  # the exit code of a process whose group can no longer work
_CAUSE = "cause"
_SECONDS_TO_UNWIND = 2
_dismissed = threading.Event()


def take_place(gpus: int | None) -> None:
    """Returns only in a process that is to run the command: one that is alone, or a group's lead."""
    if gpus is None or gpus == 1:
        return
    if not 1 < gpus <= limits.GPUS:
        raise InputError(f"--gpus must be from 1 to {limits.GPUS}, not {gpus}")
    if sys.platform != "linux":
        raise InputError("--gpus needs Linux, as NCCL does. On Windows, use WSL2")
    processes = Processes.launched()
    if processes.count == 1:
        raise typer.Exit(_launch(gpus))
    if processes.count_on_node % gpus:
        raise InputError(
            f"--gpus {gpus} cannot divide the {processes.count_on_node} processes of this node into groups"
        )
    os.environ[GROUP_SIZE] = str(gpus)
    end_with(os.getppid())
    if Processes.launched().is_follower:
        for number in (signal.SIGINT, signal.SIGTERM):  # it has no file to tidy
            signal.signal(number, signal.SIG_DFL)
        log.setLevel(logging.ERROR)
        from h3run.runner.distributed import follow

        follow()
        _dismissed.set()
        raise typer.Exit


def dismiss_group(code: object) -> None:
    """When the lead's command has ended. If that failed before they met, the launcher stops the others."""
    processes = Processes.launched()
    if processes.group_size > 1 and not processes.is_follower and (processes.is_connected or not code):
        with (group := processes.group()).in_step():
            group.from_lead(None)
        _dismissed.set()


def leave_broken_group(cause: str) -> NoReturn:
    """The first cause is the one that is shown."""
    if cause := cause and f"process {Processes.launched().rank}: {in_flags(cause)}":
        if folder := os.environ.get(MEETING_FOLDER):
            with suppress(OSError), Path(folder, _CAUSE).open("x", encoding="utf-8") as file:
                file.write(cause)
        else:
            say(f"error: {cause}")
    os._exit(_BROKEN)  # a tidier exit would wait for the others


def end_with(parent: int) -> None:
    threading.Thread(target=_end_with_the_others, args=[parent], daemon=True).start()


def _end_with_the_others(launcher: int) -> None:
    """A process that waits for another's card sees no signal and no error."""
    while not is_gone(launcher):
        if not _dismissed.is_set() and Processes.launched().has_lost_a_peer():
            time.sleep(_SECONDS_TO_UNWIND)
            if not _dismissed.is_set():
                break
        time.sleep(0.2)
    os._exit(_BROKEN)


def _launch(count: int) -> int:
    """This same command, so many times."""
    from torch.distributed.elastic import multiprocessing as launcher

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    with scratch_folder() as folder:
        shared = _settings() | {MEETING_FOLDER: str(folder), "WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        running = launcher.start_processes(
            "h3run",
            sys.executable,
            dict.fromkeys(range(count), ("-m", "h3run", *sys.argv[1:])),
            {rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)},
            launcher.DefaultLogsSpecs(str(folder)),
        )
        try:
            ended = running.wait(period=0.1)
        except launcher.SignalException as stop:
            say_stopped()
            return 128 + stop.sigval
        finally:
            running.close(timeout=2 * _SECONDS_TO_UNWIND)
        return _exit_code({rank: it.exitcode for rank, it in ended.failures.items()} if ended else {}, folder / _CAUSE)


def _settings() -> dict[str, str]:
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {HAS_SPEAKER: "1", "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}


def _exit_code(failures: Mapping[int, int], cause: Path) -> int:
    """Once one has failed, the launcher ends the rest with SIGTERM."""
    signals = {rank: signal.Signals(-code) for rank, code in failures.items() if code < 0}
    lead, again = failures.get(0, 0), "Finished passes are kept: give the same command to go on"
    if killed := {rank: number for rank, number in signals.items() if number != signal.SIGTERM}:
        rank, number = min(killed.items())
        hint = ", as happens when RAM runs out" if number == signal.SIGKILL else ""
        raise RunError(f"process {rank} was killed by {number.name}{hint}, so all have stopped. {again}")
    if cause.exists():
        raise RunError(f"all processes have stopped, because of {cause.read_text(encoding='utf-8')}")
    if not failures or lead in (1, 2):  # it has said why
        return lead
    raise RunError(f"one of the processes was stopped, so all have. {again}")
