"""Asks the file system about one path. Any of these may hang on a dead mount."""

import itertools
import os
import shutil
import stat
import sys
from pathlib import Path

import psutil

from nbmonitor.diagnose.probes.worker_limits import descriptor_limits
from nbmonitor.diagnose.wording import counted, size

_NETWORK_TYPES = ("nfs", "cifs", "smb", "fuse.", "lustre", "gpfs", "ceph", "beegfs", "9p", "afs")
_MOST_ENTRIES = 50_000


def file_state(path: str) -> str:
    """Whether the file can be read now."""
    try:
        status = Path(path).stat()
        if not stat.S_ISREG(status.st_mode):
            return "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
        with Path(path).open("rb") as file:
            file.read(1)
    except FileNotFoundError:
        return "missing" if Path(path).parent.exists() else "missing, and so is its folder"
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    return f"readable, {size(status.st_size)}" if status.st_size else "empty (0 bytes)"


def mount_of(path: str) -> str | None:
    """From the table of mounts alone, so it answers for a dead one too. Links must be resolved already."""
    real = Path(path).absolute()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    if not mounts:
        return None
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))  # a later mount hides an earlier
    remote = ", not a local disk" if mount.fstype.startswith(_NETWORK_TYPES) else ""
    return f"{mount.mountpoint} ({mount.fstype}{remote})"


def free_space(path: str) -> str:
    nearest = Path(path).absolute()
    nearest = next(place for place in (nearest, *nearest.parents) if place.exists())
    usage = shutil.disk_usage(nearest)
    space = f"{size(usage.free)} of {size(usage.total)}"
    if sys.platform != "win32" and (status := os.statvfs(nearest)).f_files:
        space += f", and {status.f_favail:,} of {status.f_files:,} inodes"
    return space


def open_descriptors() -> str | None:
    if sys.platform == "win32":
        return None
    if (limits := descriptor_limits()) is None:
        return None
    limit, _ = limits
    try:
        return f"{psutil.Process().num_fds():,} of {limit:,} allowed"
    except (OSError, psutil.Error):  # counting them takes one more
        return f"likely all {limit:,} that are allowed"


def memory_maps() -> str:
    limit = int(Path("/proc/sys/vm/max_map_count").read_text())
    with Path("/proc/self/maps").open("rb") as maps:
        return f"{sum(1 for _ in maps):,} of {limit:,} allowed"


def folder_size(folder: str) -> str:
    with os.scandir(folder) as entries:
        count = sum(1 for _ in itertools.islice(entries, _MOST_ENTRIES))
    return f"{'at least ' * (count == _MOST_ENTRIES)}{counted(count, 'item')} directly in {folder}"
