"""Folders that are slow to fill, and so are kept for later runs."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def cached_folder(name: str, fill: Callable[[Path], None]) -> Path:
    """`fill` makes the folder that it is given."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "asofdb"
    folder = cache / name
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        # Renamed when whole, so that an interrupted run leaves nothing to be taken for the contents.
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            output = Path(scratch) / name
            fill(output)
            output.rename(folder)
    return folder
