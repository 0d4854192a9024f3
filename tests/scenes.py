"""Third-person scenes with depth: ground, sky, boxes, and a man whom the camera follows and orbits."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import cv2
import numpy as np

from h3run.media.video import SilentWriter


@dataclass
class Scene:
    seed: int = 0
    size: tuple[int, int] = (416, 240)
    view: float = 65  # degrees across
    boxes: int = 40
    contrast: float = 40
    distance: float = 4  # from the camera to the man. At 0 it is his eye
    walk: float = 1.5  # metres a second
    turns: tuple[float, float, float] = (11, 36, 7)  # degrees a second: a slow pan, a sharp one, a tilt
    has_clouds: bool = True
    has_keys_drawn: bool = False
    lag: int = 0  # frames before the motion starts to answer a key
    easing: tuple[float, ...] = (1,)  # the weight of the keys of that frame, and of each one before it

    def film(self, path, keys):
        """`keys` has each frame's."""
        return write_video(path, self.frames(keys))

    def frames(self, keys):
        man, yaw, pitch, frames = np.array([0, -1.3, 0.0]), 0.7 * self.seed, -0.15, []
        for index, (pan, tilt, ahead, aside) in enumerate(self._speeds(keys) / 24):
            yaw, pitch = yaw + np.radians(pan), pitch + np.radians(tilt)
            level = cv2.Rodrigues(np.array([0, yaw, 0.0]))[0]
            man = man + level @ [aside, 0, ahead]
            facing = level @ cv2.Rodrigues(np.array([pitch, 0, 0.0]))[0]
            eye = man - facing[:, 2] * self.distance
            eye[1] = min(eye[1], -0.3)
            frames.append(self._drawn_on(self._seen(eye, facing), index * bool(ahead or aside)))
        return np.stack(frames)

    def _speeds(self, keys):
        asked = []
        for down in keys:
            pan, tilt, ahead, aside = ((plus in down) - (minus in down) for plus, minus in ("LJ", "KI", "WS", "DA"))
            walk = self.walk / max(1, np.hypot(aside, ahead))
            asked.append((pan * self.turns["F" in down], tilt * self.turns[2], ahead * walk, aside * walk))
        response = np.r_[np.zeros(self.lag), self.easing] / sum(self.easing)
        return np.stack([np.convolve(axis, response)[: len(keys)] for axis in np.transpose(asked)], 1)

    @cached_property
    def _lens(self):
        width, height = self.size
        focal = width / 2 / np.tan(np.radians(self.view / 2))
        return np.array([[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]])

    @cached_property
    def _texture(self):
        random = np.random.default_rng(self.seed)
        noise = sum(
            cv2.resize(random.normal(size=(side, side)), (512, 512), interpolation=cv2.INTER_CUBIC)
            for side in (16, 48, 128)
        )
        return (128 + self.contrast * noise / noise.std()).clip(0, 255).astype(np.uint8)

    @cached_property
    def _walls(self):
        """Each one's corners, from the top left on clockwise, as seen from outside."""
        random, walls = np.random.default_rng(self.seed), []
        for _ in range(self.boxes):
            angle, (away, half, height) = random.uniform(0, 2 * np.pi), random.uniform((13, 0.8, 2), (40, 2.5, 8))
            x, z = away * np.sin(angle), away * np.cos(angle)
            corners = [(x + half * a, z + half * b) for a, b in ((-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1))]
            for (x0, z0), (x1, z1) in pairwise(corners):
                walls.append([(x0, -height, z0), (x1, -height, z1), (x1, 0, z1), (x0, 0, z0)])
        return np.array(walls).reshape(-1, 4, 3)

    def _seen(self, eye, facing):
        columns, rows = np.meshgrid(*(np.arange(side, dtype=np.float32) for side in self.size))
        x, y, z = (a * columns + b * rows + c for a, b, c in (facing @ np.linalg.inv(self._lens)).astype(np.float32))
        eye_x, eye_y, eye_z = eye.tolist()
        reach = -eye_y / np.maximum(y, 1e-3)
        across = np.where(y > 0, (eye_x + reach * x) * 24, np.arctan2(x, z) * 512 / np.pi)
        along = np.where(y > 0, (eye_z + reach * z) * 24, y / np.hypot(x, z) * 200)
        seen = cv2.remap(self._texture, across, along, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
        clearness = np.where(y > 0, np.exp(-((reach / 22) ** 2)), 0.4 * self.has_clouds)
        picture = (seen * clearness + np.where(y > 0, 128, 190) * (1 - clearness)).astype(np.uint8)

        walls, patch = (self._walls - eye) @ facing, np.float32([(0, 0), (47, 0), (47, 63), (0, 63)])
        for index in np.argsort(-np.linalg.norm(walls.mean(1), axis=1)):
            wall = walls[index]
            if wall[:, 2].min() > 0.5 and np.cross(wall[1] - wall[0], wall[3] - wall[0]) @ wall[0] > 0:
                corners = ((wall / wall[:, 2:]) @ self._lens.T)[:, :2].astype(np.float32)
                if corners[:, 0].max() > 0 and corners[:, 0].min() < self.size[0]:
                    paint = self._texture[index * 37 % 440 :, index * 91 % 440 :][:64, :48] // 4 * 3 + index % 4 * 15
                    warp = cv2.getPerspectiveTransform(patch, corners)
                    cv2.warpPerspective(
                        paint.astype(np.uint8), warp, self.size, picture, borderMode=cv2.BORDER_TRANSPARENT
                    )
        return picture

    def _drawn_on(self, picture, stride):
        (width, height), middle = self.size, self.size[0] // 2
        if self.distance:
            metre, swing = round(self._lens[0, 0] / self.distance), np.sin(stride * 0.5)
            top, hips, half = height // 2 - metre // 2, height // 2 + metre // 2, metre // 4
            picture[top:hips, middle - half : middle + half] = self._texture[: hips - top, : 2 * half] // 2
            for side in (-1, 1):
                foot = middle + side * half // 2, round(hips + metre * (0.7 + 0.1 * side * swing))
                cv2.line(picture, (foot[0], hips), foot, 30, half // 2)
        if self.has_keys_drawn:
            for left, letters in ((10, "WASD"), (width - 110, "<^v>")):
                cv2.putText(picture, letters, (left, height - 20), cv2.FONT_HERSHEY_SIMPLEX, 1, 255, 3)
        return np.repeat(picture[..., None], 3, 2)


def write_video(path, frames):
    with path.open("wb") as file, SilentWriter(file, frames.shape[2], frames.shape[1]) as writer:
        writer.add(np.ascontiguousarray(frames))
        writer.finish()
    return path
