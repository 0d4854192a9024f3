"""Work on a model in every process of its group. The lead runs the command, and the others do as it says."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch

from h3run.errors import Cancelled, GroupBroken, H3RunError, InputError
from h3run.model.hardware import TORCH_LOCK, choose_device
from h3run.model.model import Description, Model
from h3run.parallel.group import ALONE, Group
from h3run.parallel.links import check_links
from h3run.parallel.processes import Processes
from h3run.progress import Progress, Stage, silent
from h3run.runner.failures import explain_failure

Result = TypeVar("Result")

_STAGES_IN_STEP = (Stage.LOAD_BLOCKS, Stage.DENOISE, Stage.DECODE)  # which every process reports alike
_model_numbers: WeakKeyDictionary[Model, int] = WeakKeyDictionary()
_numbers = count()


class _Order(NamedTuple):
    number: int
    model_number: int
    description: Description | None  # of a model that is new to them
    work: Callable[..., Any]
    arguments: dict[str, Any]


def distributed(work: Callable[..., Result], model: Model, **arguments: Any) -> Result:
    """`work(model, **arguments)`. The others get no callbacks, but stop if `progress` raises."""
    group = model.hardware.group
    if group.size == 1:
        return work(model, **arguments)
    description = None
    if model not in _model_numbers:
        _model_numbers[model] = next(_numbers)
        description = replace(model.description, hardware=replace(model.hardware, group=ALONE))
    theirs = {name: value for name, value in arguments.items() if not callable(value)}
    theirs |= {"progress": silent} if "progress" in arguments else {}
    order = _Order(next(_numbers), _model_numbers[model], description, work, theirs)

    def lead() -> Result:
        group.from_lead(order)
        return _obey(order, model, arguments)

    with TORCH_LOCK, group.in_step():  # threads' orders must not mix
        return _failing_as_one(order.number, lead)


def follow() -> None:
    """Until the lead dismisses its group."""
    group, models = Processes.launched().group(), dict[int, Model]()

    def carry_out(order: _Order) -> None:
        if order.description:
            models[order.model_number] = Model(_on_own_device(order.description, group))
        _obey(order, models[order.model_number], order.arguments)

    with group.in_step():
        while order := _failing_as_one(-1, partial(group.from_lead, None)):
            try:
                _failing_as_one(order.number, partial(carry_out, order))
            except (H3RunError, Cancelled, torch.OutOfMemoryError):
                continue  # the lead has the same failure, and says what comes next


def _failing_as_one(number: int, work: Callable[[], Result]) -> Result:
    """A failure that is not the whole group's leaves the others waiting for ever, so then all must stop."""
    processes = Processes.launched()
    try:
        return work()
    except (Exception, Cancelled) as error:
        can_go_on = isinstance(error, H3RunError | Cancelled | torch.OutOfMemoryError)
        if processes.all_failed_alike(str(number), type(error).__name__) and can_go_on:
            raise
        is_an_echo = isinstance(error, Cancelled) or processes.has_lost_a_peer()
        raise GroupBroken("" if is_an_echo else explain_failure(error)) from error


def _obey(order: _Order, model: Model, arguments: dict[str, Any]) -> Any:
    if "progress" in arguments:
        arguments = arguments | {"progress": _stopping_as_one(arguments["progress"], model.hardware.group)}
    with model.hardware.running():
        if order.description:
            _meet(model)
        return order.work(model, **arguments)


def _stopping_as_one(progress: Progress, group: Group) -> Progress:
    """When the lead is cancelled, it goes on to a point at which it can tell the others."""
    is_cancelled = False

    def report(stage: str, done: int, total: int) -> None:
        nonlocal is_cancelled
        try:
            progress(stage, done, total)
        except Cancelled:
            is_cancelled = True
        if stage in _STAGES_IN_STEP and group.from_lead(is_cancelled):
            raise Cancelled

    return report


def _on_own_device(description: Description, group: Group) -> Description:
    device = choose_device(description.hardware.device.type)
    return replace(description, hardware=replace(description.hardware, device=device, group=group))


def _meet(model: Model) -> None:
    group, own = model.hardware.group, (model.kernels.names(), model.hardware.name)
    if other := next((it for it in group.from_each(own) if it != own), None):
        raise InputError(f"`gpus` needs cards of one kind, and here are a {own[1]} and a {other[1]}")
    # Now, so that a link that does not work shows before loading, and NCCL's buffers count as taken in the placement.
    check_links(group, model.hardware.device)
