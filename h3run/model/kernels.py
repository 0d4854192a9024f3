"""Which form of each optimised piece runs. One that fails its check gives way to the next."""

from collections.abc import Callable, Iterable
from typing import Literal

import torch

from h3run.errors import RunError
from h3run.model.compiling import COMPILED, EAGER
from h3run.model.hardware import Hardware
from h3run.model.profiles import Profile
from h3run.model.switches import switched_on
from h3run.model.weights.quantized import Format
from h3run.progress import log
from h3run.routing.attention import TUNED_TABLE
from h3run.routing.kernels import FP8_FORM_OF, MASKED, SAGE, exact_kernels, has_sage
from h3run.routing.merge import PLAIN, merges
from h3run.routing.patch import Rules

Piece = Literal["attention", "8-bit attention", "merge", "8-bit product", "blocks", "decoder"]

OFF = "off"  # an 8-bit piece is off, so the exact one runs in its place
_LONGEST_REASON = 300


class Disagrees(Exception):
    """A form ran, but gave another result than the plain one."""


class Kernels:
    """For each piece, the forms that have not been given up, the fastest first."""

    def __init__(
        self, hardware: Hardware, profile: Profile, rules: Rules, head_dim: int, formats: Iterable[Format] = ()
    ) -> None:
        """`formats` are those of the transformer's quantized weights."""
        tuned = rules.reads == TUNED_TABLE
        attention = switched_on(exact_kernels(hardware.device, hardware.dtype, head_dim) if tuned else [MASKED])
        matmuls = matmuls_of(hardware, profile, formats)
        eight_bit = [FP8_FORM_OF[name] for name in attention if name in FP8_FORM_OF and "fp8" in matmuls]
        if matmuls and attention != [MASKED] and hardware.is_cuda and has_sage():
            eight_bit.append(SAGE)
        compiling = [COMPILED, EAGER] if hardware.is_cuda else [EAGER]
        self._forms: dict[Piece, list[str]] = {
            "attention": attention,
            "8-bit attention": switched_on([*eight_bit, OFF]),
            "merge": switched_on(merges(hardware.device) if attention != [MASKED] else [PLAIN]),
            "8-bit product": switched_on([*matmuls, OFF]),
            "blocks": switched_on(compiling),
            "decoder": switched_on(compiling),
        }
        self._group = hardware.group
        self.given_up: list[str] = []

    def __getitem__(self, piece: Piece) -> str:
        return self._forms[piece][0]

    @property
    def matmul(self) -> str | None:
        return None if self["8-bit product"] == OFF else self["8-bit product"]

    def names(self) -> dict[str, str]:
        return {piece: forms[0] for piece, forms in self._forms.items()}

    def settle(self, piece: Piece, check: Callable[[str], None]) -> None:
        """Keep the first form that passes `check` in every process. A plain one that ends the list is not checked."""
        forms = self._forms[piece]
        while forms[0] not in (OFF, EAGER, PLAIN):
            why = next(filter(None, self._group.from_each(_why_it_fails(check, forms[0]))), None)
            if why is None:
                return
            failure = f"{piece}: {forms[0]} failed its check ({why})"
            if len(forms) == 1:
                raise RunError(f"{failure}, and there is no other. Check that torch matches the driver")
            del forms[0]
            instead = "the exact one" if forms[0] == OFF else forms[0]
            self.given_up.append(f"{failure}, so {instead} runs instead")
            log.warning(self.given_up[-1])


def matmuls_of(hardware: Hardware, profile: Profile, formats: Iterable[Format]) -> list[str]:
    """The 8-bit matmuls to try, in order. INT8 goes first for INT8 weights, which FP8 would round a second time."""
    is_int8 = any(stored.codes == torch.int8 for stored in formats)
    return sorted(hardware.matmuls_for(profile), key=lambda matmul: is_int8 and matmul != "int8")


def _why_it_fails(check: Callable[[str], None], form: str) -> str | None:
    try:
        check(form)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        why = str(error) if isinstance(error, Disagrees) else f"{type(error).__name__}: {error}"
        return " ".join(why.split())[:_LONGEST_REASON]
    return None
