"""Where no JupyterLab is watching."""

import json
import subprocess
import sys

import nbformat
import pytest

from tests.support.kernel import CARD_TYPE, RUN_TYPE
from tests.support.training import SETUP

FAILING = "model(torch.zeros(2, 5))"


@pytest.fixture
def notebook(tmp_path):
    sources = ("%load_ext nbmonitor", SETUP, "train()\nevaluate()", FAILING)
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    kernel = {"kernelspec": {"name": "python3", "language": "python", "display_name": "Python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "in.ipynb")
    return tmp_path / "in.ipynb"


def module(*arguments, cwd, **options):
    return subprocess.run(
        [sys.executable, "-m", *arguments], cwd=cwd, capture_output=True, text=True, **options
    )


def test_terminal_ipython_prints_a_summary_and_the_card(tmp_path):
    (tmp_path / "setup.py").write_text(SETUP)
    typed = f"%load_ext nbmonitor\nfrom setup import *\ntrain(); evaluate()\n{FAILING}\n"
    done = module("IPython", "--simple-prompt", "--no-banner", cwd=tmp_path, input=typed)

    summary, _, card = done.stdout.partition("RuntimeError")
    assert "finished" in summary
    assert "val/top1" in summary
    assert "shape-mismatch" in card
    assert "nbmonitor:" not in done.stderr


def test_papermill_saves_a_picture_and_the_card_but_no_widget(notebook):
    module("papermill", notebook, "out.ipynb", cwd=notebook.parent)

    saved = json.loads(notebook.with_name("out.ipynb").read_text())
    bundles = [output.get("data", {}) for cell in saved["cells"] for output in cell.get("outputs", [])]
    (dashboard,) = [bundle for bundle in bundles if RUN_TYPE in bundle]
    assert "val/top1" in "".join(dashboard["text/plain"])
    assert [bundle[CARD_TYPE]["id"] for bundle in bundles if CARD_TYPE in bundle] == ["shape-mismatch"]
    assert not any("widget" in kind for bundle in bundles for kind in bundle)


def test_nbconvert_makes_a_page_with_charts_and_the_card_though_only_the_kernel_has_our_packages(notebook):
    notebook.with_name("elsewhere.py").write_text(
        "import sys\n"
        "sys.modules.update(nbmonitor=None, anywidget=None, torch=None)\n"
        "from nbconvert.nbconvertapp import main\n"
        "main()"
    )
    done = module("elsewhere", "--execute", "--allow-errors", "--to", "html", notebook, cwd=notebook.parent)

    assert done.returncode == 0, done.stderr
    page = notebook.with_suffix(".html").read_text(encoding="utf-8")
    assert "shape-mismatch" in page
    assert 'alt="Chart: Loss"' in page
    assert "plotly" not in page.lower()


def test_colabs_clearing_of_tagged_output_does_not_repeat_the_dashboard(kernel):
    cell = kernel.run("""
        import time
        nbmonitor.log({"loss": 1.0})
        nbmonitor.current_run().series("loss")
        time.sleep(0.2)
        screen, content = get_ipython().display_pub, {"wait": False, "output_tags": ("temporary",)}
        screen.session.send(screen.pub_socket, "clear_output", content, parent=screen.parent_header)
    """)

    kinds = [message["msg_type"] for message in cell.messages if "display" in message["msg_type"]]
    assert kinds == ["display_data", "update_display_data"]
