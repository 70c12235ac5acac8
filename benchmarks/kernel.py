"""A kernel with somebody at it, so that the dashboard's work is counted too."""

import ast
import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jupyter_client.manager import run_kernel

Execute = Callable[[str], Any]


@contextlib.contextmanager
def kernel() -> Iterator[Execute]:
    """Yield a function that runs a cell, and returns the value of its last line if that is a literal."""
    with tempfile.TemporaryDirectory() as folder:
        # A temporary folder of its own holds no crash records of earlier kernels.
        own = {"NBMONITOR_DIR": f"{folder}/runs", "TMPDIR": folder}
        options = {"cwd": Path(__file__).parents[1], "env": os.environ | own}
        client: Any
        with run_kernel(**options) as client:

            def execute(code: str) -> Any:
                messages: list[dict[str, Any]] = []
                reply = client.execute_interactive(code, allow_stdin=True, output_hook=messages.append)
                if reply["content"]["status"] != "ok":
                    raise RuntimeError("\n".join(reply["content"]["traceback"]))
                results = [
                    message["content"] for message in messages if message["msg_type"] == "execute_result"
                ]
                return ast.literal_eval(results[-1]["data"]["text/plain"]) if results else None

            yield execute
