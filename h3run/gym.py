"""The model as a Gymnasium environment: `gymnasium.make("h3run:World-v0", model=…, first_frame=…, prompt=…)`."""

from inspect import signature
from typing import Any

import numpy as np
from gymnasium import Env, spaces
from numpy.typing import NDArray

from h3run.media.frames import Pixels
from h3run.runner.runner import Runner
from h3run.schedule.grid import FPS
from h3run.schedule.keys import KEYS


class World(Env[Pixels, NDArray[np.int8]]):
    """An observation is the last frame, an action the nine keys, and the reward 0. It never ends by itself.

    Keywords go to `Runner` or to `Runner.start`, whichever takes them. `episode` is the one under way.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": FPS}  # noqa: RUF012

    def __init__(self, seconds: float = 1, render_mode: str | None = None, **settings: Any) -> None:
        options = {name: settings.pop(name) for name in signature(Runner).parameters if name in settings}
        self.render_mode, self._seconds, self._settings = render_mode, seconds, settings
        self._runner = Runner(**options)
        self.episode = self._runner.start(**settings)
        self._seen = np.array(self.episode.first_frame)
        self.observation_space = spaces.Box(0, 255, self._seen.shape, np.uint8)
        self.action_space = spaces.MultiBinary(len(KEYS))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Pixels, dict[str, Any]]:
        """`options` replace `start`'s keywords, such as the prompt. With no seed anywhere, one is drawn."""
        super().reset(seed=seed)
        settings: dict[str, Any] = {"seed": int(self.np_random.integers(2**32))} | self._settings | (options or {})
        self.episode = self._runner.start(**settings if seed is None else settings | {"seed": seed})
        self._seen = np.array(self.episode.first_frame)
        return self._seen.copy(), {}

    def step(self, action: NDArray[np.int8]) -> tuple[Pixels, float, bool, bool, dict[str, Any]]:
        seen = self.episode.step(action, self._seconds)
        self._seen = seen.frames[-1].copy()
        return self._seen.copy(), 0.0, False, False, {"frames": seen.frames, "sound": seen.sound}

    def render(self) -> Any:
        return self._seen.copy() if self.render_mode else None

    def close(self) -> None:
        self._runner.unload()
