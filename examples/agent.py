"""An agent that turns mini's camera until the blue light is in the middle: python examples/agent.py"""

from pathlib import Path

import numpy as np

import h3run


def light_at(frame):
    """How far the bluest spot is to the right of the middle, and below it, as shares of the picture."""
    blueness = frame[..., 2].astype(int) - frame[..., 0]
    rows, columns = np.nonzero(blueness > 0.9 * blueness.max())
    nearest = np.abs(columns - frame.shape[1] / 2).argmin()
    is_same = np.hypot(rows - rows[nearest], columns - columns[nearest]) < 12
    return columns[is_same].mean() / frame.shape[1] - 0.5, rows[is_same].mean() / frame.shape[0] - 0.5


shot = h3run.Runner("mini").start(first_frame=Path(__file__).with_name("lights.png"), prompt="Lights.", pass_frames=22)
frame = np.array(shot.first_frame)
for _ in range(20):
    right, down = light_at(frame)
    keys = ["L" if right > 0 else "J"] * int(abs(right) > 0.06) + ["I" if down > 0 else "K"] * int(abs(down) > 0.06)
    print(f"the light is at {right:+.2f}, {down:+.2f}: {'+'.join(keys) or 'done'}")
    if not keys:
        break
    frame = shot.step(keys, seconds=0.5).frames[-1]
print(shot.save("agent.mp4", overwrite=True).video)
