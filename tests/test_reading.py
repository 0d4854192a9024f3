import json
import random
import struct

import jsonschema
import numpy as np
import pytest
from PIL import Image, ImageCms
from support import EXAMPLES, segments, write_json

import h3run
from h3run import InputError, limits
from h3run.schedule.images import load_image, notes_on_image

CLEAN = {"prompt": "A café, 雨天.", "seed": 2, **segments((0, 2, "W"), (2, 9, "S+J"), unit="slots")}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends_change_nothing(tmp_path, encoding):
    path = tmp_path / "t.json"
    path.write_bytes(json.dumps(CLEAN, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(encoding))
    assert h3run.load_timeline(path) == h3run.load_timeline(CLEAN)


def test_letter_case_and_whole_floats_change_nothing():
    spans = [{"Start": 0.0, "END": 2.0, "Keys": "w"}, {"start": 2, "end": 9, "keys": ["j", "Back"]}]
    written = {"Prompt": CLEAN["prompt"], "SEED": 2.0, "Unit": "Slots", "Segments": spans}
    assert h3run.load_timeline(written) == h3run.load_timeline(CLEAN)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "the file is empty"),
        ("{}", "has no actions"),
        ("[]", "is a JSON object"),
        ('{"segments": [], "unit": "seconds"}', "segments is empty"),
        ('{\n "preset": "back",\n}', "line 3, column 1|line 2, column 18"),
        ('{"seed": 1, "seed": 2, "preset": "back"}', "'seed' is given twice"),
        ('{"seed": 1, "Seed": 2, "preset": "back"}', "'seed' is given twice"),
        ('{"segments": [{"start": 0, "start": 1}]}', r"segments\[0\]: the field 'start' is given twice"),
        ('{"segments": [{"start": NaN}]}', r"segments\[0\].start: NaN"),
        ('{"cfg_scale": 1e999}', "cfg_scale: Infinity"),
        (json.dumps(segments((-1, 2, "W"))), r"segments\[0\].start: .*-1"),
        (json.dumps(segments((0, 1, "W"), (3, 2, "W"))), r"segments\[1\]: end \(2\) must come after start \(3\)"),
        (json.dumps(segments((0, 1.5, "W"), unit="frames")), r"segments\[0\]: frames are whole numbers"),
        (json.dumps(segments((0, 1, "W"), unit=None)), "segments need a unit"),
        ('{"unit": "seconds", "segments": [{"start": 0, "end": 1, "key": "W"}]}', r"segments\[0\].*'key'.*'keys'"),
        ('{"promt": "x", "preset": "back"}', "'promt'.*'prompt'"),
        ('{"preset": "forwrd"}', "'forwrd'.*'forward'"),
        ('{"preset": "back", "slots": ["W", "W"]}', "preset and slots"),
        ('{"preset": "back", "width": 100}', "width: .*96 or 128"),
        ('{"preset": "back", "seed": true}', "seed: should be a number"),
        ('{"preset": "back", "steps": 2.5}', "steps: "),
        ('{"preset": "back", "prompt": "\\ud800"}', "prompt: "),
        ('{"preset": "back", "first_frame": "a\\u0000.png"}', "first_frame: "),
        ('{"preset": "back", "duration": 3, "num_frames": 22}', "not both"),
        ('{"clauses": ["a", " "]}', r"clauses\[1\]: is empty"),
        ("[" * 20 + "]" * 20, "nested more than 16"),
        pytest.param("[" * 100_000, "nested more than 16", id="very deep"),
        pytest.param('{"seed": ' + "9" * 5000 + "}", "digits", id="endless number"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_place(tmp_path, text, words):
    (path := tmp_path / "t.json").write_text(text)
    with pytest.raises(InputError, match=rf"t\.json: .*({words})"):
        h3run.plan(path)


def test_a_file_that_is_too_large_or_not_unicode_is_refused(tmp_path):
    with (path := tmp_path / "t.json").open("wb") as file:
        file.truncate(limits.FILE_BYTES + 1)
    with pytest.raises(InputError, match="limit of 64 MiB"):
        h3run.plan(path)
    path.write_bytes('{"prompt": "café"}'.encode("latin-1"))
    with pytest.raises(InputError, match="save the file as UTF-8"):
        h3run.plan(path)


def test_the_first_frame_is_relative_to_the_file_but_an_override_is_not(tmp_path):
    path = write_json(tmp_path / "t.json", {"First_Frame": "a.png", "frames": ["W"], "Seed": 1})
    assert h3run.load_timeline(path).first_frame == tmp_path / "a.png"
    changed = h3run.load_timeline(path, first_frame="b.png", preset="back", seed=0)
    assert (str(changed.first_frame), changed.level, changed.seed) == ("b.png", "preset", 0)


def test_the_schema_accepts_every_example_and_no_unknown_field(cli):
    schema = cli("schema").json
    examples = [json.loads(path.read_text()) for path in EXAMPLES.glob("*.json")]
    for example in examples:
        jsonschema.validate(example | {"$schema": "schema.json"}, schema)
    assert {h3run.plan(example).level for example in examples} == {"preset", "segments", "frames", "slots", "clauses"}
    for wrong in ({"promt": "x"}, {"seed": "two"}, segments((-1, 2, "W"))):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(wrong, schema)


GREYS = np.random.default_rng(0).integers(0, 256, (32, 64), np.uint8)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "16 bits"])
def test_every_kind_of_png_gives_the_same_pixels(tmp_path, mode):
    image = (
        Image.fromarray(GREYS.astype(np.uint16) * 257) if mode == "16 bits" else Image.fromarray(GREYS).convert(mode)
    )
    image.save(tmp_path / "a.png")
    assert np.array_equal(load_image(tmp_path / "a.png", (64, 32)), np.stack([GREYS] * 3, -1))


def test_transparency_shows_as_white_not_as_black_patches(tmp_path):
    Image.new("RGBA", (64, 32), (0, 0, 0, 0)).save(tmp_path / "a.png")
    assert np.array(load_image(tmp_path / "a.png", (64, 32))).min() == 255
    assert "white" in notes_on_image(tmp_path / "a.png", (64, 32))[0]


def test_a_phone_photo_is_turned_upright_and_loses_its_exif(tmp_path):
    upright = Image.linear_gradient("L").resize((64, 128)).convert("RGB")
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "a phone"
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=exif, quality=98)
    loaded = load_image(tmp_path / "a.jpg", (64, 32))
    assert np.abs(np.array(loaded, int) - np.array(upright)[48:80]).max() <= 2
    assert not loaded.getexif()
    assert "64×128" in notes_on_image(tmp_path / "a.jpg", (64, 32))[0]


def test_a_portrait_is_cropped_not_stretched_and_the_note_says_how_much(tmp_path):
    portrait = Image.new("RGB", (480, 832), "white")
    portrait.paste("red", (190, 366, 290, 466))
    portrait.save(tmp_path / "a.png")
    pixels = np.array(load_image(tmp_path / "a.png", (832, 480)))
    rows, columns = np.nonzero(pixels[..., 1] < 128)
    assert abs(np.ptp(rows) - np.ptp(columns)) <= 1 and pixels[..., 0].min() > 200
    assert "removes 67% of it, at the top and bottom" in notes_on_image(tmp_path / "a.png", (832, 480))[0]


def test_a_bad_image_is_refused_by_name(tmp_path):
    (tmp_path / "text.png").write_text("not an image")
    (tmp_path / "cut.png").write_bytes((EXAMPLES / "lights.png").read_bytes()[:2000])
    Image.new("1", (10_000, 9_000)).save(tmp_path / "huge.png")
    Image.new("1", (1, 60_000)).save(tmp_path / "strip.png")
    reasons = {"none": "none.png does not exist", "text": "not an image", "cut": "cannot be read", "huge": "limit"}
    for name, words in (reasons | {"strip": "too narrow"}).items():
        with pytest.raises(InputError, match=words):
            load_image(tmp_path / f"{name}.png", (832, 480))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"preset": "back" // the usual\n}', "no comments"),
        ('/* mine */ {"preset": "back"}', "no comments"),
        ('{"preset": "back",\n}', "trailing comma"),
        ('{"slots": ["W", "W", ]}', "trailing comma"),
        ('{\u201cpreset\u201d: "back"}', "curly quotes"),
        ('{"preset": "back\u201d,\n"seed": 1}', "curly quotes"),
        ("{'preset': 'back'}", "single quotes"),
    ],
)
def test_the_slips_of_hand_written_json_are_named(tmp_path, text, cause):
    (path := tmp_path / "t.json").write_text(text, encoding="utf-8")
    with pytest.raises(h3run.InputError, match=f"line \\d.*{cause}"):
        h3run.plan(path)


def display_p3():
    """sRGB's profile has the same curve, so only its primaries change."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {
        b"rXYZ": (0.51512, 0.2412, -0.00105),
        b"gXYZ": (0.29198, 0.69225, 0.04189),
        b"bXYZ": (0.1571, 0.06657, 0.78407),
    }
    for tag, xyz in primaries.items():
        [start] = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, start + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


@pytest.mark.parametrize(("mode", "suffix"), [("RGB", "png"), ("RGBA", "png"), ("P", "png"), ("RGB", "tiff")])
def test_a_display_p3_first_frame_reaches_the_model_as_srgb(tmp_path, mode, suffix):
    image = Image.new("RGB", (32, 32), (200, 70, 55))
    (image.quantize() if mode == "P" else image.convert(mode)).save(
        path := tmp_path / f"a.{suffix}", icc_profile=display_p3()
    )
    assert load_image(path, (32, 32)).getpixel((0, 0)) == (217, 56, 45)


def test_an_srgb_profile_changes_nothing_and_a_damaged_one_is_named(tmp_path):
    image = Image.frombytes("RGB", (32, 32), random.Random(0).randbytes(3072))
    image.save(
        path := tmp_path / "a.png", icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    )
    assert load_image(path, (32, 32)).tobytes() == image.tobytes()
    image.save(path, icc_profile=display_p3()[:100])
    with pytest.raises(h3run.InputError, match="colour profile is damaged"):
        load_image(path, (32, 32))
