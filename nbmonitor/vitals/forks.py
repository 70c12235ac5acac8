"""Keeps a fork from catching one of our threads halfway through an import.

The child would wait for ever if it imported that module too, since the thread that holds its lock is gone.
"""

import functools
import os
import sys
import threading
import time
import traceback

_PATIENCE_SECONDS = 2.0  # the import may be waiting for one that the forking thread is in


@functools.cache
def let_imports_finish_before_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_wait_for_imports)


def _wait_for_imports() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _is_importing() and time.monotonic() < deadline:
        time.sleep(0.002)


def _is_importing() -> bool:
    ours = {thread.ident for thread in threading.enumerate() if thread.name.startswith("nbmonitor")}
    return any(
        frame.f_code.co_name == "_find_and_load"
        for thread, innermost in sys._current_frames().items()
        if thread in ours and thread != threading.get_ident()
        for frame, _ in traceback.walk_stack(innermost)
    )
