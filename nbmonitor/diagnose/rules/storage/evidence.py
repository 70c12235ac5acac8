"""What the storage rules share: which file failed, and what the machine says about it."""

import os
import re

from nbmonitor.diagnose.clues import Clue
from nbmonitor.diagnose.failure import Failure
from nbmonitor.diagnose.probes import storage
from nbmonitor.diagnose.probes.paths import path_in_use

_PATH_IN_MESSAGE = re.compile(
    r"""(?:\[(?:Errno|WinError)\ \d+\][^:\n'"]+:|name\ ?=|open\ file|reading|writing|stat|access)
      \ ?b?(['"])(?P<quoted>[^\n]+?)\1
    | Error:\ +(?P<bare>[^\s;:][^\n;:]*);\ [A-Z]  # TensorFlow
    """,
    re.VERBOSE,
)
_IO_ERRORS = (
    r"Input/output error",
    r"Stale (?:NFS )?file handle",
    r"Transport endpoint is not connected",
    r"Remote I/O error|Structure needs cleaning|Cannot send after transport endpoint shutdown",
    r"\[Errno (?:6|112|70)\] (?:Device not configured|No such device or address|Host is down"
    r"|Communication error)",
    r"\[Errno (?:103|107|110|121|74)\] [\w /]+: '",  # a network's error, on a file
    r"\[WinError (?:21|23|59|64|433|483|1117|1392)\]",
    r"\[Errno 5\]",
)
# A closed terminal, a socket and a serial port fail with the same words as a disk.
_NOT_A_FILE = re.compile(
    r"\bprint\(|\binput\(|std(?:out|err|in)|/tqdm/|termios|/pty\.py|pexpect|ptyprocess|/serial/|sock|smbus"
)


def find_io_error(failure: Failure) -> Clue | None:
    return next(filter(_is_about_a_file, failure.find_all(*_IO_ERRORS)), None)


def _is_about_a_file(clue: Clue) -> bool:
    if named := _PATH_IN_MESSAGE.search(clue.quote):
        return "/dev/" not in named[0]
    return not any(_NOT_A_FILE.search(f"{frame.path} {frame.source}") for frame in clue.message.frames[-1:])


def failed_path(failure: Failure, clue: Clue) -> str | None:
    named = _PATH_IN_MESSAGE.search(clue.quote)
    if named:
        return named["quoted"] or named["bare"]
    return failure.probe(path_in_use, failure.error, clue.message)


def file_evidence(failure: Failure, path: str | None) -> dict[str, str | None]:
    """With no path, the working folder stands in for the file's place."""
    place, where = (path, "") if path else (".", " (working folder)")
    real = failure.probe(os.path.realpath, place) or place
    return {
        "File": path,
        "The file now": failure.probe(storage.file_state, path) if path else None,
        f"Mount{where}": failure.probe(storage.mount_of, real),
        f"Free space{where}": failure.probe(storage.free_space, place),
        "Open files": failure.probe(storage.open_descriptors),
    }
