"""Paths as people type them."""

import os
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """Absolute, with `~` expanded. `Path.expanduser` would raise for a name such as `~old.log`."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111
