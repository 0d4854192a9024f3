"""What a user is told of each timeline of a batch."""

from typing import TYPE_CHECKING

from h3run.cli.output import say
from h3run.schedule.explain import describe_losses

if TYPE_CHECKING:
    from h3run.runner.shot import Shot

_ONLY_OF_TIMING = {"shift", "rollover"}  # a change of keys moves by a frame or two, as in most timelines in seconds
_HARMLESS_NOTES = (  # how they start. Any other note of a plan may tell of lost input
    *("The video is chained", "Ending at", "The timeline ends at", "This is one pass of"),
    *("The last pass is given", "The wording is not the one", "The model was trained on passes"),
)


class Remarks:
    """Says what is lost of each timeline, once. A harmless note is said only for the first timeline that has it."""

    def __init__(self, is_one_of_many: bool) -> None:
        self._is_one_of_many = is_one_of_many
        self._places: set[str | None] = set()
        self._said: set[str] = set()
        self._has_left_out = False

    def __call__(self, shot: "Shot") -> None:
        if shot.place in self._places:
            return
        topics = _topics(shot)
        self._places.add(shot.place)
        remarks = shot.remarks
        if new := [remark for remark in remarks if topics.get(remark) not in self._said]:
            say(*([f"{shot.place}:"] if self._is_one_of_many else []), *new)
        if len(new) < len(remarks) and not self._has_left_out:
            say("Harmless notes are not repeated for further timelines. Lost input is told for each.")
            self._has_left_out = True
        self._said.update(topics.values())


def _topics(shot: "Shot") -> dict[str, str]:
    """For each harmless remark, what it has in common with those that would only repeat it."""
    topics = {note: note for note in shot.image_notes}  # a crop of another size is news
    losses = {loss for slot in shot.plan.shown_slots() for loss in slot.losses}
    if losses <= _ONLY_OF_TIMING:
        topics |= dict.fromkeys(describe_losses(shot.plan), " ".join(sorted(losses)))
    return topics | {note: start for note in shot.plan.notes for start in _HARMLESS_NOTES if note.startswith(start)}
