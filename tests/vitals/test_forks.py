import os
import subprocess
import sys

import pytest

FORKING = """
import os, signal, sys, threading, time
import nbmonitor

with nbmonitor.start():
    threading.Thread(target=__import__, args=("slow",), name="nbmonitor: importing").start()
    while "slow" not in sys.modules:
        time.sleep(0.01)
    if not os.fork():
        signal.alarm(20)
        import slow
        os._exit(slow.ANSWER)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_can_import_what_a_thread_of_ours_was_importing_at_the_fork(tmp_path):
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(0.3)\nANSWER = 42")
    done = subprocess.run([sys.executable, "-c", FORKING], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "42\n", done.stderr
