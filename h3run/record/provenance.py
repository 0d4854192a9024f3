"""Which h3run this is, and what it runs on."""

import json
import os
import platform
import subprocess
from contextlib import suppress
from functools import cache
from importlib import metadata

from h3run.files import file_sha256, json_sha256
from h3run.resources import PACKAGE, shipped

COMPUTING = (
    *("model/", "routing/", "loader/", "parallel/group.py", "internals.py", "media/video.py"),
    *("runner/one_pass.py", "runner/request.py", "runner/sampling.py", "runner/noise.py", "runner/store.py"),
    *("schedule/grid.py", "schedule/keys.py", "configs/pin.toml", "configs/profiles.toml"),
)
_PACKAGES = (
    *("torch", "diffusers", "transformers", "tokenizers", "safetensors", "accelerate", "huggingface_hub"),
    *("numpy", "pillow", "av", "triton", "fa3-fwd", "sageattention", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"),
)


def version() -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("h3run")
    return "not installed"


def source_sha256() -> str:
    """Of the code and the data that it reads. A checkout and its wheel give the same value."""
    return json_sha256(_file_hashes())


def compute_sha256() -> str:
    """Of the part of those that turns a pass's request into its bits. So a new line of help empties no cache."""
    return json_sha256({name: sha256 for name, sha256 in _file_hashes().items() if name.startswith(COMPUTING)})


@cache
def _file_hashes() -> dict[str, str]:
    files = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    for folder in map(shipped, ("configs", "patches")):
        files |= {path.relative_to(folder.parent).as_posix(): path for path in folder.rglob("*.toml")}
    return {name: file_sha256(path) for name, path in files.items()}


@cache
def commit() -> str | None:
    """From the checkout, from pip's note of a Git install, or from the Docker image's build."""
    if (PACKAGE.parent / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "-C", str(PACKAGE.parent), "rev-parse", "HEAD"]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    with suppress(metadata.PackageNotFoundError, KeyError):
        return json.loads(metadata.distribution("h3run").read_text("direct_url.json") or "{}")["vcs_info"]["commit_id"]
    return os.environ.get("H3RUN_COMMIT") or None


@cache
def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
