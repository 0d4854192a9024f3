"""The pinned files on the Hugging Face Hub and in its cache. Imports no torch."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from pydantic import BaseModel, TypeAdapter, ValidationError

from h3run.errors import H3RunError, RunError, is_disk_full
from h3run.files import write_whole
from h3run.loader.digests import git_blob_sha1
from h3run.loader.folder import is_model_file
from h3run.loader.pin import Repository
from h3run.resources import cache_folder


class Listed(BaseModel, frozen=True):
    """What the Hub says of a file: large ones have a SHA-256, small ones only their Git hash."""

    size: int
    sha256: str | None = None
    git_sha1: str | None = None

    def matches(self, path: Path, sha256: str) -> bool:
        if path.stat().st_size != self.size:
            return False
        return sha256 == self.sha256 if self.sha256 else git_blob_sha1(path) == self.git_sha1


Listing = dict[str, Listed]
_REACH_SECONDS = 10
_LISTING = TypeAdapter(Listing)


def snapshot_folder(repository: Repository) -> Path:
    cache = Path(constants.HF_HUB_CACHE)
    return cache / f"models--{repository.repo.replace('/', '--')}" / "snapshots" / repository.revision


def page_of(repository: Repository) -> str:
    return f"https://huggingface.co/{repository.repo}"


def listing(repository: Repository) -> Listing:
    """The hashes of a revision's model files. Stored, because offline the Hub client trusts whatever is cached."""
    stored = cache_folder() / "listings" / f"{repository.repo.replace('/', '--')}@{repository.revision}.json"
    with suppress(OSError, ValidationError):
        return _LISTING.validate_json(stored.read_bytes())
    with _advice(repository):
        # The listing call retries for half a minute, which a machine with no network would pay on every run.
        huggingface_hub.get_session().head(constants.ENDPOINT, timeout=_REACH_SECONDS)
        tree = huggingface_hub.HfApi().list_repo_tree(repository.repo, recursive=True, revision=repository.revision)
        files = {
            file.path: Listed(size=file.size, sha256=file.lfs.sha256 if file.lfs else None, git_sha1=file.blob_id)
            for file in tree
            if isinstance(file, huggingface_hub.RepoFile) and is_model_file(file.path)
        }
        write_whole(stored, _LISTING.dump_json(files, indent=1).decode())
    return files


def fetch(repository: Repository, name: str, again: bool = False) -> Path:
    """A file's place in the cache. It is downloaded if it is not there, or if asked for `again`."""
    with _advice(repository):
        if again:  # a cache that was copied has files, not links, and the client would leave those as they are
            (snapshot_folder(repository) / name).unlink(missing_ok=True)
        path = huggingface_hub.hf_hub_download(
            repository.repo, name, revision=repository.revision, force_download=again
        )
    return Path(path)


@contextmanager
def _advice(repository: Repository) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the HTTP client, and so its errors, differ between huggingface_hub's releases
        raise _explain(error, repository) from error


def _explain(error: Exception, repository: Repository) -> H3RunError:
    name, page = repository.repo, page_of(repository)
    log_in = "set HF_TOKEN, or run `hf auth login`"
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if is_disk_full(error):
        advice = "the disk is full. Free some space, or set HF_HOME to a larger disk; finished files are kept"
    elif isinstance(error, PermissionError) or getattr(error, "errno", None) == errno.EROFS:
        advice = f"the cache cannot be written ({error}). Set HF_HOME to a folder of your own"
    elif status in (401, 403) and huggingface_hub.get_token() is None:
        advice = f"it needs a Hugging Face token, and none is set. Accept its terms at {page}, then {log_in}"
    elif isinstance(error, errors.GatedRepoError):
        advice = f"it is gated, and your token's account has no access. Accept its terms at {page}"
    elif status in (401, 403):
        advice = f"the Hub refused your token. Make a new one that may read it, then {log_in}"
    elif status == 404:
        advice = f"the Hub does not have its pinned revision {repository.revision}, or a file of it. See {page}"
    elif constants.HF_HUB_OFFLINE:
        advice = "HF_HUB_OFFLINE is set. Unset it, and run `h3run download` once with a network"
    else:
        # The error's own text can hold a signed address.
        cause = f"HTTP {status}" if status else type(error.__cause__ or error).__name__
        advice = f"the Hub cannot be reached ({cause}). Check the network and any proxy; finished files are kept"
    return RunError(f"cannot fetch {name}: {advice}")
