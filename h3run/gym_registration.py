"""Register the environment with Gymnasium, whichever is imported first. Importing it here would slow every command."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def register_when_imported() -> None:
    if gymnasium := sys.modules.get("gymnasium"):
        _register(gymnasium)
    else:
        sys.meta_path.insert(0, _Watcher())


def _register(gymnasium: ModuleType) -> None:
    gymnasium.register("World-v0", "h3run.gym:World")


class _Watcher:
    """Finds Gymnasium as Python would, and registers once its code has run."""

    _is_looking = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "gymnasium" or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_looking = False
        if spec:
            run = spec.loader.exec_module

            def run_and_register(module: ModuleType) -> None:
                run(module)
                _register(module)

            spec.loader.exec_module = run_and_register
        return spec
