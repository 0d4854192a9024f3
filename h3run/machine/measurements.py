"""What a benchmark found."""

from pydantic import BaseModel


class Share(BaseModel):
    """One process's part of a step that is split, timed on one device. It leaves out the wait for the exchange."""

    processes: int
    step_seconds: float
    exchanged_bytes: int
    """What that process would send to the others in a step. It receives as much."""


class Measurement(BaseModel):
    step_seconds: float
    """The median evaluation, both guidance branches together."""
    first_step_seconds: float
    """The first evaluation of this method in this process, with any compiling and checking of kernels."""
    tflops: float
    seconds: dict[str, float]
    """Each stage of one pass. A profile's is timed with a new timeline and prompt, on the loaded model."""
    peak_gpu_bytes: int | None
    needed_gpu_bytes: int | None
    """The peak without the part of the text encoder that is kept only because there is room for it."""
    kernel: str
    evaluations: int
    load_seconds: float | None = None
    placement: str | None = None
    kernels: dict[str, str] | None = None
    velocity_error: float | None = None
    """The first step's video velocity's error against the baseline's, or against exact's if there was no baseline."""
    latents_error: float | None = None
    """The final video latents' error against exact's."""
    exchanged_bytes: int = 0
    """What the first process sent to the others in a step."""
    shares: list[Share] = []


class Benchmark(BaseModel):
    device: str
    precision: str
    torch: str
    full_size: bool
    rows: int
    steps: int
    processes: int
    step_seconds: dict[str, float | None]
    methods: dict[str, Measurement]
    alone: dict[str, Measurement]
    """With several processes: the same profiles on one."""
    skipped: dict[str, str]
    failed: dict[str, str]
