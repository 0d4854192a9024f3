"""A rough picture of a pass while it is denoised, at almost no cost."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

from h3run.media.video import Frames

_DAMPING = 0.02  # a first frame may use few of the latents' directions


class Sketcher:
    """A linear map from latents to colours, fitted to the pass's own first frame."""

    def __init__(self, image: Image.Image, latents: Tensor) -> None:
        _, channels, _, height, width = latents.shape
        colours = torch.from_numpy(np.array(image.resize((width, height), Image.Resampling.BOX))).flatten(0, 1)
        inputs = pad(latents.reshape(channels, -1).T.double().cpu(), (0, 1), value=1)
        damping = _DAMPING * len(inputs) * torch.diag(pad(torch.ones(channels), (0, 1)))
        self._map = torch.linalg.solve(inputs.T @ inputs + damping, inputs.T @ colours.double()).to(latents)

    def sketch(self, latents: Tensor) -> Frames:
        """One picture for each slot, a sixteenth as wide as the video."""
        colours = latents[0].permute(1, 2, 3, 0) @ self._map[:-1] + self._map[-1]
        return colours.clamp(0, 255).to(torch.uint8).cpu().numpy()
