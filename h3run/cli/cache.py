"""h3run cache"""

from typing import Annotated

import typer

from h3run.caches import CACHES, limit_bytes
from h3run.cli import options
from h3run.cli.output import show, show_json, table


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove what h3run stored in them.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show the caches and their limit."""
    limit, rows, found = limit_bytes(), [], []
    for it in CACHES:
        if clear:
            it.clear()
        sizes = it.sizes()
        rows.append((it.holds, f"{len(sizes):,}", _amount(sum(sizes)), _amount(it.limit_bytes), it.folder))
        found.append(
            {"name": it.name, "folder": it.folder, "files": len(sizes), "bytes": sum(sizes)}
            | {"limit_bytes": it.limit_bytes}
        )
    if as_json:
        show_json({"limit_bytes": limit, "caches": found})
    else:
        note = f"The limit is {_amount(limit)} in all; H3RUN_CACHE_GIB sets it. The least recently used go first."
        show(*table([("cache", "files", "size", "limit", "folder"), *rows]), "", note)


def _amount(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
