"""The camera's own motion, from how the scene's corners move.

A turn moves every corner whatever its depth. Travel moves each along a line from the point that the camera heads for,
and near ones more. So each heading is tried: what is left across those lines must be a turn.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from h3run.verdicts.tracks import Tracks

Floats = NDArray[np.floating]

VIEW_DEGREES = 65
FOCAL = 0.5 / math.tan(math.radians(VIEW_DEGREES / 2))  # in lengths of the picture's longer side

_LENSES = (1, 0.7, 1.4)  # the focal lengths that are tried, as multiples of FOCAL
_HEADINGS = 240
_MOST_CORNERS = 160
_LEAST_CORNERS = 10
_TRACKING_ERROR = 0.0008  # radians: a third of a pixel
_WOBBLE = 0.02  # error as a share of the movement: a generated scene is not quite rigid
_LEAST_MOVING_SHARE = 0.25
_MAN_HALF_WIDTH, _MAN_TOP = 0.1, -0.2  # radians from the picture's centre
_NEAR, _FAR = 80, 5  # percentiles of nearness. Travel is measured in distances of the near one
_CROWD_SHARE, _CROWD_ERROR = 0.6, 0.2  # in leaves or a crowd, only some corners move, and each goes its own way
_CLEARLY_BETTER = 0.78
_GROUND_PREFERENCE, _LENS_PREFERENCE = 0.06, 0.02


@dataclass(frozen=True)
class CameraMotion:
    steps: Floats
    """[frames - 1, (pan left, tilt up, left, forward)]. Turns in radians, travel in distances of the near scene."""
    is_flat: bool = False
    """The picture slid as a whole, which either a turn or travel could do. The slide is given as a turn."""


def camera_motion(tracks: Tracks) -> CameraMotion:
    """The camera's motion from frame to frame, or NaN if there are too few corners to tell."""
    places = tracks.places / FOCAL
    x, y = places[0].T
    places = places[:, (abs(x) > _MAN_HALF_WIDTH) | (y < _MAN_TOP)]  # the man does not move with the scene
    if places.shape[1] < _LEAST_CORNERS:
        return CameraMotion(np.full((len(places) - 1, 4), np.nan))

    # A corner that stays put is far away, or is drawn on the picture, and tells nothing in either case.
    reach = np.linalg.norm(places - places[0], axis=2).max(0)
    is_moving = reach > _TRACKING_ERROR + _WOBBLE * np.percentile(reach, 90)
    standing = CameraMotion(np.zeros((len(places) - 1, 4)))
    if is_moving.mean() < _LEAST_MOVING_SHARE or is_moving.sum() < _LEAST_CORNERS:
        return standing
    places = places[:, is_moving]
    places = places[:, np.linspace(0, places.shape[1] - 1, min(places.shape[1], _MOST_CORNERS)).astype(int)]

    scene = _Scene(places)
    turn = min((scene.fit(_turning(scene.middles, lens)) for lens in _LENSES), key=lambda fit: fit.cost)
    slide, deep = scene.fit(_sliding(scene.middles)), scene.fit_with_depth()
    if is_moving.mean() < _CROWD_SHARE and deep.error > _CROWD_ERROR:
        return standing
    if _has_depth(min(turn.error, slide.error), deep.error):
        return CameraMotion(_whatever_the_lens(scene.steps(deep)[:, [0, 1, 3, 5]], deep))
    if turn.error < _CLEARLY_BETTER * slide.error:
        return CameraMotion(np.pad(scene.steps(turn)[:, :2], ((0, 0), (0, 2))))
    return CameraMotion(scene.steps(slide) * (1, 1, 0, 1), is_flat=True)


def _has_depth(error_without: float, error_with: float) -> bool:
    """Depths can explain any error along their lines, so they are believed only if they explain far more.

    Errors are shares of the movement. Where a flat picture leaves much of it unexplained, a smaller gain will do.
    """
    return error_without > 0.03 + 4.5 * error_with or error_without > max(0.4, 2.6 * error_with)


def _whatever_the_lens(steps: Floats, fit: "_Fit") -> Floats:
    """In an orbit, a longer lens makes the far scene slide faster and its paths curve less, by the same factor."""
    pan, _, left, _ = steps.mean(0)
    if pan * left < 0:
        share = math.sqrt(max(0, 1 + fit.farthest * left / pan)) / fit.lens
        steps[:, 2] += (1 - share) * steps[:, 0]
        steps[:, 0] *= share
    return steps


@dataclass(frozen=True)
class _Fit:
    basis: Floats  # [steps, corners, 2, motions]: how each motion moves each corner
    misses: Floats  # [corners], as shares of the usual movement
    cost: float
    lens: float = 1
    farthest: float = 0  # the nearness of the far scene

    @property
    def error(self) -> float:
        return float(np.percentile(self.misses, 70))


class _Scene:
    def __init__(self, places: Floats) -> None:
        self.middles, self._moves = (places[1:] + places[:-1]) / 2, np.diff(places, axis=0)
        self._flow = places[-1] - places[0]
        self._usual = float(np.percentile(np.linalg.norm(self._flow, axis=1), 70)) + _TRACKING_ERROR
        self._noise = _TRACKING_ERROR + _WOBBLE * self._usual

    def fit(self, basis: Floats) -> _Fit:
        mean, weights = basis.mean(0), np.ones(len(self._flow), np.float32)
        for looseness in (16, 8, 4, 4):
            misses = np.linalg.norm(self._flow - mean @ _solved(mean, self._flow, weights), axis=1)
            weights = self._trust(misses**2, looseness)
        return _Fit(basis, misses / self._usual, float(self._cost(misses**2)))

    def fit_with_depth(self) -> _Fit:
        found = [self._best_heading(lens, _spread_headings(), _GROUND_PREFERENCE) for lens in _LENSES]
        cost, lens, heading, (nearness, misses) = min(found, key=lambda it: it[0])
        # Refine that heading in ever smaller steps, by the corners alone, and as strictly as their errors allow.
        for reach in (0.25, 0.12, 0.05):
            self._noise = min(self._noise, _TRACKING_ERROR / 2 + 2 * float(np.median(misses)))
            nearby = np.vstack([heading, heading + reach * _spread_headings()[::7]])
            cost, lens, heading, (nearness, misses) = self._best_heading(lens, nearby, 0)
        nearness = nearness / (np.percentile(nearness, _NEAR) + 1e-9)
        basis = np.concatenate([_turning(self.middles, lens), _travelling(self.middles) * nearness[:, None, None]], 3)
        return _Fit(basis, misses / self._usual, cost, lens, float(np.percentile(nearness, _FAR)))

    def steps(self, fit: _Fit) -> Floats:
        """With the corners' depths known, even one frame's motion can be told."""
        weights = self._trust((fit.misses * self._usual) ** 2, 1 + fit.error * self._usual / self._noise * 2)
        return np.stack([_solved(basis, moves, weights) for basis, moves in zip(fit.basis, self._moves, strict=True)])

    def _best_heading(
        self, lens: float, headings: Floats, for_ground: float
    ) -> tuple[float, float, Floats, tuple[Floats, Floats]]:
        turning, flow = _turning(self.middles, lens).mean(0), self._flow
        lines = np.einsum("cam,hm->hca", _travelling(self.middles).mean(0), headings.astype(np.float32))
        lengths = np.linalg.norm(lines, axis=2) + 1e-6  # [headings, corners]
        right, down = lines[..., 0] / lengths, lines[..., 1] / lengths
        known = np.concatenate([turning, flow[..., None]], 2)  # [corners, 2, the three turns and the flow]
        along = right[..., None] * known[:, 0] + down[..., None] * known[:, 1]
        across = right[..., None] * known[:, 1] - down[..., None] * known[:, 0]
        weights, is_behind = np.ones_like(lengths), np.zeros(lengths.shape, bool)
        for looseness in (16, 8, 4, 2, 1, 1):
            sums = (across * weights[..., None]).swapaxes(1, 2) @ across
            sums += (along * (weights * is_behind)[..., None]).swapaxes(1, 2) @ along
            turns = np.linalg.solve(sums[:, :3, :3] + 1e-6 * np.eye(3), sums[:, :3, 3:])
            left = np.concatenate([-turns, np.ones_like(turns[:, :1])], 1).astype(np.float32)
            parallax, sideways = (along @ left)[..., 0], (across @ left)[..., 0]
            is_behind = parallax < 0  # no depth can explain a corner that moves against its line
            squares = sideways**2 + (parallax * is_behind) ** 2
            weights = self._trust(squares, looseness)
        nearness = np.maximum(parallax, 0) * lengths / (lengths**2 + 0.003)
        # Over flat ground two motions fit alike. In the true one, what is lower in the picture is nearer.
        lowness = self.middles[:, :, 1].mean(0)
        lowness, spread = lowness - lowness.mean(), nearness - nearness.mean(1, keepdims=True)
        on_ground = spread @ lowness / (np.linalg.norm(spread, axis=1) * np.linalg.norm(lowness) + 1e-9)
        costs = self._cost(squares) - for_ground * on_ground + _LENS_PREFERENCE * (lens != 1)
        best = int(costs.argmin())
        return float(costs[best]), lens, headings[best], (nearness[best], np.sqrt(squares[best]))

    def _trust(self, squares: Floats, looseness: float) -> Floats:
        return 1 / (1 + squares / (looseness * self._noise) ** 2) ** 2

    def _cost(self, squares: Floats) -> Floats:
        return (squares / (squares + self._noise**2)).mean(-1)


def _solved(basis: Floats, moves: Floats, weights: Floats) -> Floats:
    roots = np.sqrt(weights)[:, None]
    return np.linalg.lstsq((basis * roots[..., None]).reshape(-1, basis.shape[2]), (moves * roots).ravel())[0]


def _turning(places: Floats, lens: float) -> Floats:
    """How each place moves under a pan left, a tilt up and a roll."""
    x, y = places[..., 0], places[..., 1]
    xx, xy, yy = x * x / lens**2, x * y / lens**2, y * y / lens**2
    return np.stack([np.stack([1 + xx, xy, -y], -1), np.stack([xy, 1 + yy, x], -1)], -2)


def _travelling(places: Floats) -> Floats:
    """How each place moves under travel left, up and forward."""
    return np.concatenate([np.broadcast_to(np.eye(2, dtype=np.float32), (*places.shape, 2)), places[..., None]], -1)


def _sliding(places: Floats) -> Floats:
    """How each place moves when a flat picture slides right, slides down, rolls and zooms."""
    return np.concatenate([_turning(places, math.inf), places[..., None]], -1)


def _spread_headings() -> Floats:
    """Directions spread evenly over a sphere: a Fibonacci lattice."""
    index = np.arange(_HEADINGS)
    up, angle = 1 - (2 * index + 1) / _HEADINGS, index * math.pi * (3 - 5**0.5)
    return np.stack([np.sin(angle) * np.sqrt(1 - up**2), up, np.cos(angle) * np.sqrt(1 - up**2)], 1)
