"""Why torch sees no card: the usual cause is a driver that is older than its CUDA."""

import shutil
import subprocess

import torch

from h3run.errors import RunError

_LEAST_DRIVER = {"12": 525, "13": 580}  # by the CUDA release that torch was built for
_CUDA_12_BUILD = "pip install torch==2.11.0+cu128 --index-url https://download.pytorch.org/whl/cu128"


def check_driver() -> str:
    """The driver's version. Raises if this torch cannot use it."""
    if not shutil.which("nvidia-smi"):
        raise RunError("no NVIDIA driver was found. Install one; in Docker, run with --gpus all")
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, timeout=60)
    if answer.returncode or not answer.stdout.strip():
        raise RunError(f"nvidia-smi fails: {answer.stdout.strip()}. Reinstall the driver, or reboot")
    version, cuda = answer.stdout.split()[0], torch.version.cuda
    release = int(version.split(".")[0])
    if cuda is None:
        raise RunError(f"torch {torch.__version__} has no CUDA. Install a build that has: {_CUDA_12_BUILD}")
    if release < (least := _LEAST_DRIVER.get(cuda.split(".")[0], 0)):
        problem = f"driver {version} is too old for torch's CUDA {cuda}, which needs {least} or newer"
        if release < _LEAST_DRIVER["12"]:
            raise RunError(f"{problem}. Install a newer driver")
        raise RunError(f"{problem}. To keep the driver, as a container must, use torch for CUDA 12: {_CUDA_12_BUILD}")
    return version


def why_no_card() -> str:
    try:
        check_driver()
    except RunError as error:
        return str(error)
    return "`h3run doctor` checks this machine"
