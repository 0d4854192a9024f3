"""Hash weight files in parallel, and remember the results so that 140 GB is not read for every run."""

import hashlib
import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from threading import Event

from h3run.caches import DIGESTS
from h3run.errors import RunError
from h3run.files import json_sha256
from h3run.progress import Progress

_CHUNK_BYTES = 8 * 2**20
_THREADS = 16
_SETTLED_NS = 2 * 10**9  # a file this fresh could change again without its times changing


def version_of(status: os.stat_result) -> tuple[int, int, int, int]:
    """A file's version, which changes whenever its content could have changed."""
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def signature(path: Path) -> tuple[str, int, int, int, int]:
    return str(path.resolve()), *version_of(path.stat())


def sha256_of_files(paths: Sequence[Path], progress: Progress, afresh: bool = False) -> dict[Path, str]:
    digests = {path: digest for path in paths if not afresh and (digest := _remembered(path))}
    bytes_read = {path: 0 for path in paths if path not in digests}
    total = sum(path.stat().st_size for path in bytes_read)
    stop = Event()

    def hash_file(path: Path) -> None:
        started, before, digest = time.time_ns(), signature(path), hashlib.sha256()
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                if stop.is_set():
                    return
                digest.update(chunk)
                bytes_read[path] += len(chunk)
        if signature(path) != before:
            raise RunError(f"{path} changed while it was being hashed")
        digests[path] = digest.hexdigest()
        if started - before[-1] > _SETTLED_NS:
            memo = digests[path].encode() + DIGESTS.mark
            DIGESTS.add(json_sha256(before), len(memo), lambda entry: entry.write_bytes(memo))

    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            tasks = [pool.submit(hash_file, path) for path in bytes_read]
            while tasks and wait(tasks, timeout=0.2).not_done:
                progress("hash weights", sum(bytes_read.values()), total)
        finally:
            stop.set()
    for task in tasks:
        task.result()
    if tasks:
        progress("hash weights", total, total)
    return digests


def git_blob_sha1(path: Path) -> str:
    """How the Hub names a small file's content."""
    content = path.read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _remembered(path: Path) -> str | None:
    try:
        content = DIGESTS.used(json_sha256(signature(path))).read_bytes()
    except OSError:
        return None
    match = re.fullmatch(rb"([0-9a-f]{64})" + DIGESTS.mark, content)
    return match[1].decode() if match else None
