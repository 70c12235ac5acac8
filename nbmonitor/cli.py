"""The `nbmonitor` command."""

import io
import sys

from nbmonitor.verbs.group import Verbs
from nbmonitor.verbs.host import Host


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot encode every name
        sys.stdout.reconfigure(errors="backslashreplace")
    Verbs(Host()).main(prog_name="nbmonitor")
