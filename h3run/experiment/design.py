"""An experiment's shots, checked for all that can be checked without the model. Imports no torch."""

from collections.abc import Sequence
from pathlib import Path

from h3run.documents import errors_in
from h3run.errors import InputError
from h3run.experiment.definition import Setting, load_definition, settings
from h3run.loader.card import read_card
from h3run.runner.shot import Shot, new_shot
from h3run.schedule.explain import describe_losses


class Design:
    def __init__(self, name: str | Path, flags: Setting, seeds: Sequence[int] = (), strict: bool = False) -> None:
        path, definition = load_definition(name)
        self.name = path.stem
        self.definition = definition.model_copy(update={"seeds": tuple(dict.fromkeys(seeds or definition.seeds))})
        self.scenes: list[str] = []
        self.settings: dict[str, Setting] = {}  # by arm. Their models are the same in every scene
        self.shots: dict[tuple[str, str], Shot] = {}  # by arm and scene
        earlier = []
        for scene_name, scene in zip(definition.scene_names, definition.scenes, strict=True):
            self.settings = settings(definition, scene, flags, path.parent)
            if self.settings in earlier:  # flags have replaced all that it differed in
                continue
            earlier.append(self.settings)
            self.scenes.append(scene_name)
            for arm, setting in self.settings.items():
                with errors_in(f"the arm {arm}" + (f", in {scene_name}" if scene_name else "")):
                    # Every arm has the size of the experiment's own model. Only its LoRAs may change its steps.
                    defaults = read_card(self.settings[definition.arms[0].name].model, setting.loras).defaults
                    shot = new_shot(setting.actions or {}, defaults, strict, **setting.timeline_fields)
                    self.shots[arm, scene_name] = shot
                    shot.with_seed(max(self.definition.seeds))
        if len(lengths := {shot.plan.num_frames for shot in self.shots.values()}) > 1:
            raise InputError(f"the arms must be equally long to be compared, but have {sorted(lengths)} frames")

    def notes(self) -> list[str]:
        """What is lost of each arm's input, and of the images."""
        plans = {arm: shot.plan for (arm, _), shot in self.shots.items()}
        losses = [f"{arm}: {line}" for arm, plan in plans.items() for line in describe_losses(plan) + plan.notes]
        return [*losses, *dict.fromkeys(note for shot in self.shots.values() for note in shot.image_notes)]

    def passes_of(self, arm: str) -> int:
        return sum(self.shots[arm, scene].plan.passes for scene in self.scenes) * len(self.definition.seeds)

    def judged_by(self, arm: str, scene: str) -> Shot:
        """An arm with no clauses is held to the timeline of the arm that it is against."""
        other = self.definition.against(next(it for it in self.definition.arms if it.name == arm))
        return (
            self.shots[arm, scene] if self.shots[arm, scene].plan.clauses or not other else self.judged_by(other, scene)
        )
