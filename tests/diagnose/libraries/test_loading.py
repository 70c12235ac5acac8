import _ctypes
import ctypes
import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.diagnose.support import card_from, cards_for, cards_from, error, evidence, ids_for

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's loader")
LIBRARY = "libheron_rtc.so.1"


@pytest.fixture
def hidden_library(tmp_path):
    """A real library in a conda prefix, where the loader does not look."""
    loaded = (line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    small = next(path for path in loaded if "/libz.so" in path or path == getattr(_ctypes, "__file__", None))
    (tmp_path / "conda/lib").mkdir(parents=True)
    return Path(shutil.copy(small, tmp_path / "conda/lib" / LIBRARY))


@linux_only
def test_a_dlopen_that_fails_while_pinning(kernel, hidden_library):
    kernel.run(f"""
        import ctypes, torch
        os.environ["CONDA_PREFIX"] = {str(hidden_library.parents[1])!r}

        class Clip:
            def pin_memory(self):
                ctypes.CDLL({LIBRARY!r})

        clips = iter(torch.utils.data.DataLoader([0], collate_fn=lambda _: Clip()))
        clips._pin_memory = True  # torch turns it off without a GPU
    """)
    cell = kernel.attempt("next(clips)")

    (card,) = cell.cards
    seen = {item["label"]: item["value"] for item in card["evidence"]}
    assert card["id"] == "library-not-found"
    assert card["location"].startswith("Cell ")
    assert seen["Copies"] == str(hidden_library)
    assert {"LD_LIBRARY_PATH", "LD_PRELOAD"} <= seen.keys()
    assert "`pin_memory=False` moves the error" in card["cause"]

    load = f"{sys.executable} -c 'import ctypes; ctypes.CDLL(\"{LIBRARY}\")'"
    assert subprocess.run(["sh", "-c", load], capture_output=True, check=False).returncode != 0
    subprocess.run(["sh", "-c", f"{card['fixes'][0]['code']}; {load}"], check=True)


@linux_only
def test_another_version_is_shown_but_not_offered(hidden_library, monkeypatch):
    monkeypatch.setenv("CONDA_PREFIX", str(hidden_library.parents[1]))
    card = card_from(lambda: ctypes.CDLL("libheron_rtc.so.2"))

    assert evidence(card)["Copies"] == str(hidden_library)
    assert card.cause.startswith("Only other versions")


@linux_only
def test_the_loaders_cache_is_searched():
    assert "libc.so.6" in evidence(card_from(lambda: ctypes.CDLL("libc.so.99")))["Copies"]


@pytest.mark.parametrize(
    ("message", "library"),
    [
        ("ImportError: dlopen(/env/torch/_C.so, 9): Library not loaded: @rpath/libomp.dylib", "libomp.dylib"),
        ("ImportError: DLL load failed while importing _C: The specified module could not be found.", "_C"),
        (
            "Could not locate cudnn_ops64_9.dll. Please make sure it is in your library path!",
            "cudnn_ops64_9.dll",
        ),
        ("Unable to load any of {libcudnn_ops.so.9.1.0, libcudnn_ops.so.9}", "libcudnn_ops.so.9.1.0"),
    ],
)
def test_each_systems_wording_names_the_library(message, library):
    (card,) = cards_for(message)
    assert card.title == f"`{library}` could not be loaded"


def test_a_library_that_the_program_does_without_is_only_a_note():
    (card,) = cards_for(
        "W dso_loader.cc:64] Could not load dynamic library 'libnvinfer.so.7'; dlerror: libnvinfer.so.7: "
        "cannot "
        "open shared object file: No such file or directory"
    )
    assert card.severity == "note"


def test_a_missing_python_package_is_innocent():
    assert not cards_from(lambda: __import__("no_such_package"))


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        (
            "ImportError: /env/fast/_C.so: undefined symbol: _ZN2at4_ops5zeros4callEv",
            "built for another torch",
        ),
        (
            "ImportError: /lib64/libstdc++.so.6: version `GLIBCXX_3.4.29' not found (required by x.so)",
            "C++ runtime",
        ),
        ("ImportError: /lib64/libc.so.6: version `GLIBC_2.28' not found (required by x.so)", "C library"),
        ("ImportError: libcusparse.so.12: undefined symbol: __nvJitLinkAddData_12_1", "CUDA library"),
        ("ImportError: libtorch_cpu.so: undefined symbol: iJIT_NotifyEvent", "MKL"),
        (
            'OSError: [WinError 127] The specified procedure could not be found. Error loading "c10.dll"',
            "do not fit",
        ),
    ],
)
def test_builds_that_do_not_fit(message, advice):
    (card,) = cards_for(error(message))
    assert card.id == "library-abi-mismatch"
    assert advice in card.title


def test_a_live_mismatch_lists_the_installed_versions():
    import torch

    register = getattr(torch.library, "register_fake", None) or torch.library.impl_abstract
    card = card_from(lambda: register("torchheron::nms")(lambda boxes: boxes))
    assert card.id == "library-abi-mismatch"
    assert evidence(card)["Installed"].startswith(f"torch {importlib.metadata.version('torch')}, ")
    assert evidence(card)["torch"].startswith(f"{torch.__version__}, built ")


def test_numpys_harmless_warning_about_sizes_is_innocent():
    assert not ids_for(
        "x.py:2: RuntimeWarning: numpy.ufunc size changed, may indicate binary incompatibility."
    )
