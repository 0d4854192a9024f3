"""What a verdict rests on."""

from pydantic import Field

from h3run.documents import Described


class Criteria(Described):
    """Speeds are in picture widths a second. For walking they are the near scenery's growth a second."""

    least_turn: float = Field(0.02, gt=0)
    """A pan or tilt that is slower has not happened."""
    least_movement: float = Field(0.01, gt=0)
    """A walk or strafe that is slower has not happened."""
    most_drift: float = Field(0.03, gt=0)
    """A steady camera that is faster has moved."""
    most_stray: float = Field(0.05, gt=0)
    """A motion that was not asked for may be this fast, or a quarter as fast as what was asked."""
    most_heading_error: float = Field(35, gt=0, lt=90)
    """Degrees by which travel may leave a straight walk or strafe."""
    sharp_pan: float = Field(21.6, gt=0)
    """Degrees a second from which a pan is sharp, as in training."""
    lens_margin: float = Field(1.35, ge=1)
    """The lens is unknown, so a pan within this factor of `sharp_pan` counts as slow and as sharp."""
    least_texture: float = Field(0.1, gt=0, le=1)
    """The share of the picture that must have corners to follow."""
    most_lag_frames: int = Field(10, ge=0, le=48)
    """The motion may follow the keys by this many frames."""
    least_stretch_frames: int = Field(8, ge=5)
    """A stretch with fewer frames is too short to judge."""
    transition_frames: int = Field(6, ge=0)
    """Frames that are not judged on each side of a switch, after the lag. A short stretch gives up fewer."""
    window_frames: int = Field(6, ge=1)
    """So many frames beside a transition must be right, and twice as many anywhere."""
    least_judged: float = Field(0.5, ge=0.5, le=1)
    """For a video to pass, this share of its frames must be judged, and of those with keys down too."""
