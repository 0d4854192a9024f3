"""Which form of each optimised piece runs. One that fails its check gives way to the next."""

import os
from collections.abc import Callable
from typing import Literal

import torch

from h3run.errors import InputError, RunError
from h3run.model.compiling import COMPILED, EAGER
from h3run.model.hardware import Hardware
from h3run.model.profiles import Profile
from h3run.progress import log
from h3run.routing.attention import TUNED_TABLE
from h3run.routing.kernels import FP8_FORM_OF, KERNELS, MASKED, exact_kernels
from h3run.routing.merge import MERGES, PLAIN, merges
from h3run.routing.patch import Rules

Piece = Literal["attention", "8-bit attention", "merge", "8-bit product", "blocks", "decoder"]

OFF = "off"  # of an 8-bit piece: the exact one runs in its place
_SWITCHES = {*KERNELS, *MERGES, "fp8", "int8", COMPILED} - {PLAIN}
_LONGEST_REASON = 300


class Disagrees(Exception):
    """A form ran, but gave another result than the plain one."""


class Kernels:
    """For each piece, the forms that have not been given up, the fastest first."""

    def __init__(self, hardware: Hardware, profile: Profile, rules: Rules, head_dim: int) -> None:
        tuned = rules.reads == TUNED_TABLE
        attention = exact_kernels(hardware.device, hardware.dtype, head_dim) if tuned else [MASKED]
        attention = _switched_on(attention)
        fp8_attention = [FP8_FORM_OF[name] for name in attention if name in FP8_FORM_OF]
        product = hardware.product_for(profile)
        compiling = [COMPILED, EAGER] if hardware.is_cuda else [EAGER]
        self._forms: dict[Piece, list[str]] = {
            "attention": attention,
            "8-bit attention": _switched_on([*fp8_attention, OFF] if product == "fp8" else [OFF]),
            "merge": _switched_on(merges(hardware.device) if attention != [MASKED] else [PLAIN]),
            "8-bit product": _switched_on([product, OFF] if product else [OFF]),
            "blocks": _switched_on(compiling),
            "decoder": _switched_on(compiling),
        }
        self._group = hardware.group
        self.given_up: list[str] = []

    def __getitem__(self, piece: Piece) -> str:
        return self._forms[piece][0]

    @property
    def product(self) -> str | None:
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


def _why_it_fails(check: Callable[[str], None], form: str) -> str | None:
    try:
        check(form)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        why = str(error) if isinstance(error, Disagrees) else f"{type(error).__name__}: {error}"
        return " ".join(why.split())[:_LONGEST_REASON]
    return None


def _switched_on(forms: list[str]) -> list[str]:
    switched_off = set(os.environ.get("H3RUN_DISABLE", "").replace(",", " ").split())
    if unknown := switched_off - _SWITCHES:
        raise InputError(f"H3RUN_DISABLE has {min(unknown)!r}; it takes any of: {', '.join(sorted(_SWITCHES))}")
    return [form for form in forms if form not in switched_off]
