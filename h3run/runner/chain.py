"""Make a job's passes, each from the last frame of the one before."""

from collections.abc import Iterator

from h3run.files import whole_file
from h3run.progress import Progress
from h3run.record.record import PassResult
from h3run.record.video import Frames, write_silent
from h3run.runner.job import Job
from h3run.runner.passes import FinishedPass, PassStore, arrays_sha256
from h3run.runner.pipeline import Pipeline
from h3run.runner.pixels import decode_audio, decode_video
from h3run.runner.stopwatch import Stopwatch
from h3run.schedule import grid


def make_passes(pipeline: Pipeline, job: Job, store: PassStore, watch: Stopwatch, progress: Progress) -> None:
    for index in range(len(store.finished), job.plan.passes):
        if job.plan.passes > 1:
            progress("passes", index, job.plan.passes)
        _make_pass(pipeline, job, index, store, watch, progress)
    if job.plan.passes > 1:
        progress("passes", job.plan.passes, job.plan.passes)


def _make_pass(
    pipeline: Pipeline, job: Job, index: int, store: PassStore, watch: Stopwatch, progress: Progress
) -> None:
    watch.seconds.clear()
    denoised = pipeline.denoise(job, index, store.last_frame() if index else job.first_frame, watch, progress)
    models = pipeline.engine(progress).models
    arrays = {name: latents.cpu().numpy() for name, latents in denoised.latents._asdict().items()}
    # A later pass's first frame repeats the one that it started from.
    first, end = int(index > 0), job.plan.num_frames - index * grid.PASS_STRIDE

    def new_frames() -> Iterator[Frames]:
        done = 0
        progress("decode", done, job.plan.pass_frames)
        for clip in decode_video(models.vae, denoised.latents.video):
            yield clip[max(first - done, 0) : max(end - done, 0)]
            done += len(clip)
            arrays["last_frame"] = clip[-1]
            progress("decode", done, job.plan.pass_frames)

    with pipeline.hardware.running(), watch.stage("decode"), whole_file(store.piece(index)) as piece:
        write_silent(piece, new_frames(), *job.first_frame.size)
        arrays["sound"] = decode_audio(models.audio_vae, denoised.latents.audio)

    digest = arrays_sha256(arrays["video"], arrays["audio"])
    finished = FinishedPass(
        result=PassResult(seed=denoised.seed, latents_sha256=digest, evaluations=denoised.evaluations),
        routing=denoised.routing,
        seconds=watch.seconds,
        sample_rate=models.audio_vae.config.sampling_rate,
        placement=str(models.placement),
    )
    store.add(finished, arrays)
