"""Other phrases for the same keys."""

import pytest
from support import EXAMPLES, ON_TINY, request_for, segments, small, write_json

import h3run
from h3run.schedule.keys import TRAINED_PHRASES, keys_by_clause
from h3run.schedule.wording import Wording
from h3run.server.drafts import draft_of

WOMAN = {"subject": "the woman", "pronoun": "her"}
KEYS = {"slots": ["W", "", "S+A+J+F+K", "L", "W", "W", "W"]}


def test_phrases_are_replaced_and_the_keys_stay_known():
    trained, woman, first_person = (h3run.plan(KEYS | {"wording": it}) for it in ("trained", WOMAN, "First-Person"))
    assert trained == h3run.plan(KEYS) and trained.notes == []
    assert woman.clauses[:2] == [
        "the woman walks forward, camera follows her",
        "the woman stands still, camera holds steady",
    ]
    assert first_person.clauses[2] == "the camera moves backward and moves left and pans left sharply and tilts up"
    assert woman.frame_keys() == first_person.frame_keys() == trained.frame_keys()
    assert woman.notes == ["The wording is not the one that the model was trained on."]
    assert Wording.model_fields.keys() == TRAINED_PHRASES.keys()
    shipped = h3run.load_timeline(KEYS, wording="first-person").wording
    assert len({shipped.clause(keys) for keys in keys_by_clause().values()}) == 135


def test_a_wording_that_makes_two_states_one_says_so():
    notes = h3run.plan(KEYS | {"wording": {"template": "the camera {camera}", "follows": "holds steady"}}).notes
    assert notes[1:] == ["In this wording W and no keys both reach the model as 'the camera holds steady'."]


@pytest.mark.parametrize(
    ("wording", "words"),
    [
        ("third-person", "Give first-person, trained"),
        ("../presets", "unknown wording"),
        ({"subjekt": "she"}, "did you mean 'subject'"),
        ({"forward": "{motion}"}, "forward cannot hold {motion}"),
        ({"subject": "{subject}"}, "are: none"),
        ({"template": " "}, "1 to 500 characters"),
        ({"subject": "x" * 490}, "1 to 500 characters"),
    ],
)
def test_a_bad_wording_is_refused(wording, words):
    with pytest.raises(h3run.InputError) as refused:
        h3run.plan(KEYS | {"wording": wording})
    assert words in str(refused.value)


def test_a_reworded_video_verifies_replays_and_is_extended_in_its_wording(cli, runner, tmp_path):
    timeline = small(wording=WOMAN, cfg_scale=2)
    assert request_for(runner, timeline).branches[1].clauses[0] == runner.model.tokenizer.plain(
        "the woman stands still, camera holds steady"
    )
    assert cli("generate", write_json(tmp_path / "t.json", timeline), *ON_TINY, "--overlay").code == 0
    take = runner.extend("generated.mp4", at=0.5, preset="back", duration=0.5)
    assert take.read_record().clauses[0] == "the woman walks backward, camera follows her"
    assert cli("verify", take.video).code == 0 and cli("replay", take.video, "--json").json["identical"]
    assert draft_of(take.read_record().timeline, 12)["settings"]["wording"] == WOMAN
    assert cli("verify", runner.extend(take, at=0.75, wording="trained").video).code == 0
    assert (
        "too short"
        in cli(
            "generate", write_json(tmp_path / "t.json", small(wording={"template": "x"})), *ON_TINY, "--out", "x.mp4"
        ).err
    )


def test_the_judge_goes_by_the_keys(tmp_path):
    timeline = segments((0, 20, "J"), (20, 39, "L"), unit="frames", num_frames=39, prompt="Lights.")
    video = h3run.Runner("mini", "cpu").render(timeline, first_frame=EXAMPLES / "lights.png").save(tmp_path).video
    plain, worded = h3run.evaluate(video), h3run.evaluate(video, timeline | {"wording": "first-person"})
    assert [(it.keys, it.findings) for it in worded.stretches] == [(it.keys, it.findings) for it in plain.stretches]
    assert worded.judged == 1 and worded.stretches[0].clause == "the camera stays in place and pans left slowly"
