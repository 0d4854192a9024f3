"""A first or last frame, from a file as people save it to the image that the model sees."""

import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, product
from operator import sub
from pathlib import Path

from PIL import ExifTags, Image, ImageCms, ImageOps

from h3run import limits
from h3run.documents import errors_in
from h3run.errors import InputError
from h3run.schedule.timeline import ImageFile, Picture

Size = tuple[int, int]

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that swap width and height
_CROP_WORTH_A_NOTE = 0.01
_MODE_OF_SPACE = {"GRAY": "L", "CMYK": "CMYK"}
_CHART = bytes(chain.from_iterable(product((20, 70, 130, 190, 240), repeat=3)))
_ROUNDING_LEVELS = 2


def load_image(source: Path | Picture, size: Size, setting: str = "first_frame") -> Image.Image:
    """Upright sRGB, scaled to cover `size` and cropped to its centre. Errors name the `setting`."""
    with _opened(source, setting) as opened:
        image = _rgb(ImageOps.exif_transpose(opened))
    if image.size != size:
        covering = _covering(image.size, size, setting)
        left, top = (covering[0] - size[0]) // 2, (covering[1] - size[1]) // 2
        image = image.resize(covering, Image.Resampling.LANCZOS).crop((left, top, left + size[0], top + size[1]))
    image.info.clear()  # a photo's place and camera must not travel with the video
    return image


def pixels_sha256(image: Image.Image) -> str:
    return hashlib.sha256(image.tobytes()).hexdigest()


def check_image(source: Path | Picture, size: Size, setting: str = "first_frame") -> None:
    """As far as its header tells."""
    with _opened(source, setting) as image:
        _covering(image.size, size, setting)


def notes_on_image(source: Path | Picture, size: Size, setting: str = "first_frame") -> list[str]:
    """What fitting the image to the video removes."""
    with _opened(source, setting) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        width, height = image.size[::-1] if turned else image.size
        notes = [f"Any transparent parts of {_the(setting)} are shown on white."] if image.has_transparency_data else []
    covering = _covering((width, height), size, setting)
    removed = 1 - size[0] * size[1] / (covering[0] * covering[1])
    if removed >= _CROP_WORTH_A_NOTE:
        edges = "top and bottom" if covering[1] > size[1] else "left and right"
        notes.append(
            f"{_the(setting).capitalize()} is {width}×{height} and the video {size[0]}×{size[1]}: "
            f"the crop removes {removed:.0%} of it, at the {edges}."
        )
    return notes


def _the(setting: str) -> str:
    return f"the {setting.replace('_', ' ')}"


def _covering(image: Size, video: Size, setting: str) -> Size:
    scale = max(video[0] / image[0], video[1] / image[1])
    width, height = round(image[0] * scale), round(image[1] * scale)
    if width * height > limits.IMAGE_PIXELS:
        raise InputError(f"{_the(setting)}, {image[0]}×{image[1]}, is too narrow a strip to cover the video")
    return width, height


@contextmanager
def _opened(source: Path | Picture, setting: str) -> Iterator[Image.Image]:
    file = io.BytesIO(source) if isinstance(source, ImageFile) else source if isinstance(source, Path) else None
    name = f"{setting} {source}" if isinstance(source, Path) else _the(setting)
    too_large = f"{name} has more than {limits.IMAGE_PIXELS:,} pixels, which is the limit"
    try:
        with (
            errors_in(None, setting),
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(file, formats=_FORMATS) if file else nullcontext(_image(source, setting)) as image,
        ):
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise InputError(too_large)
            yield image
    except FileNotFoundError:
        raise InputError(f"{name} does not exist", setting) from None
    except Image.DecompressionBombError:
        raise InputError(too_large, setting) from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{name} is not an image in one of: {', '.join(_FORMATS)}", setting) from None
    except (OSError, SyntaxError) as error:
        raise InputError(f"{name} cannot be read: {error}", setting) from None


def _image(picture: object, setting: str) -> Image.Image:
    import numpy as np

    if not isinstance(picture, Image.Image):
        pixels = np.asarray(picture)
        if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
            raise InputError(
                f"{setting} as an array must be uint8 and [height, width, 3], not {pixels.dtype} {list(pixels.shape)}"
            )
        picture = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    if 0 in picture.size:
        raise InputError(f"{setting} has no pixels")
    return picture


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise OSError("its pixels are floating-point numbers with no known range; save it with 8 or 16 bits")
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey to white.
        image = image.convert("I").point(lambda level: level / 257 + 0.5).convert("L")
    opacity, is_grey = None, Image.getmodebase(image.mode) == "L"
    if image.has_transparency_data:
        image = image.convert("RGBA")
        opacity = image.getchannel("A")
    colours = _in_srgb(image, profile, is_grey) if profile else image.convert("RGB")
    if opacity is None:
        return colours
    colours.putalpha(opacity)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), colours).convert("RGB")


def _in_srgb(image: Image.Image, icc_profile: bytes, is_grey: bool) -> Image.Image:
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        mode = _MODE_OF_SPACE.get(profile.profile.xcolor_space.strip(), "RGB")
        if (mode == "CMYK") != (image.mode == "CMYK") or (mode == "L" and not is_grey):
            return image.convert("RGB")  # a profile left from before a conversion, which viewers ignore too
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError) as error:
        raise OSError(f"its colour profile is damaged ({error}); save it again as sRGB") from None
    # The many sRGB profiles differ by their rounding, which must not make one picture into several.
    chart = Image.frombytes("RGB", (len(_CHART) // 3, 1), _CHART)
    if mode == "RGB" and max(map(abs, map(sub, transform.apply(chart).tobytes(), _CHART))) <= _ROUNDING_LEVELS:
        return image.convert("RGB")
    return transform.apply(image.convert(mode))
