"""The pinned files on the Hugging Face Hub and in its cache. Imports no torch."""

import errno
import json
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import huggingface_hub
from huggingface_hub import constants, errors
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from h3run.errors import RunError, is_disk_full
from h3run.files import write_whole
from h3run.loader.digests import git_blob_sha1
from h3run.loader.folder import is_model_file
from h3run.loader.pin import Repository
from h3run.resources import cache_folder


class Listed(BaseModel, frozen=True):
    """What the Hub says of a file: large ones have a SHA-256, small ones only their Git hash."""

    size: int | None
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None
    git_sha1: Annotated[str, Field(pattern="^[0-9a-f]{40}$")] | None = None

    def matches(self, path: Path, sha256: str) -> bool:
        if self.size not in (None, path.stat().st_size):
            return False
        return sha256 == self.sha256 if self.sha256 else git_blob_sha1(path) == self.git_sha1


Listing = dict[str, Listed]
_REACH_SECONDS = 10
_LISTING = TypeAdapter(Listing)
_LOG_IN = "set HF_TOKEN, or run `hf auth login`"


def snapshot_folder(repository: Repository) -> Path:
    cache = Path(constants.HF_HUB_CACHE)
    return cache / f"models--{repository.repo.replace('/', '--')}" / "snapshots" / repository.revision


def page_of(repository: Repository) -> str:
    return f"https://huggingface.co/{repository.repo}"


def listing(repository: Repository, copy: Path | None = None, covering: str = "") -> Listing:
    """The hashes of a revision's model files. Stored, because offline the Hub client trusts whatever is cached.

    `copy` is a folder that `hf download --local-dir` may have filled. A stored list that has no name beginning with
    `covering` is passed over.
    """
    stored = cache_folder() / "listings" / f"{repository.repo.replace('/', '--')}@{repository.revision}.json"
    with suppress(OSError, ValidationError):
        files = _LISTING.validate_json(stored.read_bytes())
        if any(name.startswith(covering) for name in files):
            return files
    clients_folders = [snapshot_folder(repository).parents[1], *([copy / ".cache/huggingface"] if copy else [])]
    for folder in clients_folders:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return _clients_listing(folder / "trees" / f"{repository.revision}.json")
    files = _hubs_listing(repository)
    with suppress(OSError):  # a cache that cannot be written costs a request for each run
        write_whole(stored, _LISTING.dump_json(files, indent=1).decode())
    return files


def _clients_listing(tree: Path) -> Listing:
    """The listing that `hf download` stored. The client's own reader of this file leaves out the SHA-256s."""
    return {
        name: Listed(size=file["size"], sha256=file.get("lfs_sha256"), git_sha1=file["blob_id"])
        for name, file in json.loads(tree.read_bytes())["files"].items()
        if is_model_file(name)
    }


def _hubs_listing(repository: Repository) -> Listing:
    with _advice(repository):
        # The listing call retries for half a minute, which a machine with no network would pay on every run.
        huggingface_hub.get_session().head(constants.ENDPOINT, timeout=_REACH_SECONDS)
        tree = huggingface_hub.HfApi().list_repo_tree(repository.repo, recursive=True, revision=repository.revision)
        return {
            file.path: Listed(size=file.size, sha256=file.lfs.sha256 if file.lfs else None, git_sha1=file.blob_id)
            for file in tree
            if isinstance(file, huggingface_hub.RepoFile) and is_model_file(file.path)
        }


def fetch(repository: Repository, name: str, again: bool = False) -> Path:
    """A file's place in the cache. It is downloaded if it is not there, or if asked for `again`."""
    with _advice(repository):
        path = huggingface_hub.hf_hub_download(
            repository.repo, name, revision=repository.revision, force_download=again
        )
    return Path(path)


def require_unchanged(repository: Repository, name: str, listed: Listed) -> None:
    """Refuse a file that no revision pins if the Hub's has changed, before fetching gigabytes of it."""
    with _advice(repository):
        url = huggingface_hub.hf_hub_url(repository.repo, name, revision=repository.revision)
        etag = huggingface_hub.get_hf_file_metadata(url).etag
    if etag != listed.sha256:
        raise RunError(
            f"{page_of(repository)} now has another {name} than the pinned one. To use that, fetch it yourself and "
            "give its folder as `model`"
        )


@contextmanager
def _advice(repository: Repository) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the HTTP client, and so its errors, differ between huggingface_hub's releases
        raise RunError(f"cannot fetch {repository.repo}: {_what_to_do(error, repository)}") from error


def _what_to_do(error: BaseException, repository: Repository) -> str:
    """Advice for a failed fetch. It leaves out an HTTP error's own text, which can hold a signed address."""
    # The client wraps most refusals in an error that says only that the file is not cached.
    while isinstance(error, errors.LocalEntryNotFoundError | ValueError) and error.__cause__:
        error = error.__cause__
    page, kept = page_of(repository), "Finished files are kept"
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    # To those without access, a gated repository lists its hashes as asterisks.
    is_gated = isinstance(error, errors.GatedRepoError | ValidationError)
    if is_disk_full(error):
        return f"the disk is full. Free some space, or set HF_HOME to a larger disk. {kept}"
    if getattr(error, "errno", None) in (errno.EACCES, errno.EPERM, errno.EROFS):
        return f"the cache cannot be written ({error}). Set HF_HOME to a folder of your own"
    if _is_from_xet(error):
        refusal = re.search(r"\b[45]\d\d [A-Z][A-Za-z ]+", str(error))
        return (
            f"the Hub answers, but its Xet store, which has the large files, refused or failed "
            f"({refusal[0] if refusal else type(error).__name__}). Let any proxy or firewall reach *.xethub.hf.co, "
            f"or set HF_HUB_DISABLE_XET=1 to do without it. {kept}"
        )
    if (is_gated or status == 401) and huggingface_hub.get_token() is None:
        return f"it needs a Hugging Face token, and none is set. Accept its terms at {page}, then {_LOG_IN}"
    if is_gated:
        return f"it is gated, and your token's account has no access. Accept its terms at {page}"
    by_status = {
        401: f"the Hub refused your token. Make a new one that may read it, then {_LOG_IN}",
        402: f"your account's download allowance is used up (HTTP 402). See its billing page, or wait. {kept}",
        403: "access is forbidden (HTTP 403). Give your token leave to read gated repositories, check that no proxy "
        f"blocks the Hub, and see whether {page} is offered where you are",
        404: f"the Hub does not have its pinned revision {repository.revision}, or a file of it. See {page}",
        429: f"the Hub limits how often it is asked (HTTP 429). Wait a few minutes. For a higher limit, "
        f"{_LOG_IN}. {kept}",
    }
    if status is not None:
        return by_status.get(status, f"the Hub answered HTTP {status}. Try again later. {kept}")
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set. Unset it, and run `h3run download` once with a network"
    return f"the Hub cannot be reached ({type(error).__name__}). Check the network and any proxy. {kept}"


def _is_from_xet(error: BaseException) -> bool:
    """Xet raises errors of built-in types, so only the traceback identifies them."""
    return traceback.extract_tb(error.__traceback__)[-1].name == "xet_get" if error.__traceback__ else False
