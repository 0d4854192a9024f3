"""H3RUN_DISABLE: the optimisations that a user has switched off."""

import os

from h3run.errors import InputError
from h3run.model.compiling import COMPILED
from h3run.routing.kernels import KERNELS
from h3run.routing.merge import MERGES, PLAIN

PINNED = "pinned"
_SWITCHES = {*KERNELS, *MERGES, "fp8", "int8", COMPILED, PINNED} - {PLAIN}


def switched_on(forms: list[str]) -> list[str]:
    switched_off = set(os.environ.get("H3RUN_DISABLE", "").replace(",", " ").split())
    if unknown := switched_off - _SWITCHES:
        raise InputError(f"H3RUN_DISABLE has {min(unknown)!r}; it takes any of: {', '.join(sorted(_SWITCHES))}")
    return [form for form in forms if form not in switched_off]
