import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.diagnose.support import card_from, cards_for, cards_from, error, evidence, ids_for

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's devices that always fail")
IO_ERROR = "OSError: [Errno 5] Input/output error"


def unreadable_file(folder):
    """Reading a process's memory at address 0 gives a real EIO."""
    folder.mkdir(parents=True)
    (folder / "shard.bin").symlink_to("/proc/self/mem")
    return folder / "shard.bin"


@linux_only
def test_an_io_error_shows_the_file_and_its_mount(tmp_path):
    shard = unreadable_file(tmp_path / "data")
    card = card_from(lambda: np.load(shard))

    assert card.id == "storage-io-error"
    seen = evidence(card)
    assert seen["File"] == str(shard)
    assert seen["The file now"] == "cannot be read: Input/output error"
    assert seen["Mount"] == "/proc (proc)"
    assert "allowed" in seen["Open files"]


@linux_only
def test_on_drive_the_folder_is_counted_and_the_copy_is_written_out(tmp_path):
    shard = unreadable_file(tmp_path / "drive/MyDrive/moths")
    (shard.parent / "labels.csv").touch()
    card = card_from(lambda: np.load(shard))

    assert card.id == "drive-io-error"
    assert evidence(card)["Folder"] == f"2 items directly in {shard.parent}"
    assert f"shutil.copytree({str(shard.parent)!r}" in card.fixes[0].code


def test_a_script_on_drive_does_not_put_another_disks_file_there():
    assert ids_for(error(f"{IO_ERROR}: '/mnt/bucket/a.jpg'", "/content/drive/MyDrive/feed.py")) == [
        "storage-io-error"
    ]


def test_the_whole_of_drive_is_never_offered_for_copying():
    (card,) = cards_for(f"{IO_ERROR}: '/content/drive/MyDrive/moths.npy'")
    assert "copytree('/content/drive/MyDrive/YOUR_DATA'" in card.fixes[0].code


def test_a_dropped_drive_is_mounted_again_first():
    (card,) = cards_for(
        "OSError: [Errno 107] Transport endpoint is not connected: '/content/drive/MyDrive/x'"
    )
    assert "force_remount=True" in card.fixes[0].code


@pytest.mark.parametrize(
    "report",
    [
        error(IO_ERROR, ("report.py", "print(line)")),
        error(
            "OSError: [Errno 107] Transport endpoint is not connected", ("net.py", "self.sock.shutdown(2)")
        ),
        error("FileNotFoundError: [Errno 2] No such file or directory: '/content/drive/MyDrive/x.yaml'"),
        error("OSError: [Errno 28] inotify watch limit reached"),
    ],
)
def test_terminals_sockets_and_wrong_paths_are_innocent(report):
    assert not ids_for(report)


@linux_only
@pytest.mark.parametrize(
    "save", [lambda path: torch.save(torch.ones(9999), path), lambda path: path.write_text("x")]
)
def test_a_full_disk(save):
    card = card_from(lambda: save(Path("/dev/full")))
    assert card.id == "disk-full"
    assert evidence(card)["File"] == "/dev/full"
    assert " of " in evidence(card)["Free space"]


def test_a_quota_is_not_called_a_full_disk():
    (card,) = cards_for(error("OSError: [Errno 122] Disk quota exceeded"))
    assert card.title == "Your disk quota is used up"


def test_an_empty_file_cannot_be_mapped(tmp_path):
    (tmp_path / "tokens.bin").touch()
    card = card_from(lambda: np.memmap(tmp_path / "tokens.bin", mode="r"))
    assert card.id == "file-mapping-failed"
    assert evidence(card)["The file now"] == "empty (0 bytes)"


def test_mapping_a_missing_file_is_innocent(tmp_path):
    assert not cards_from(lambda: np.memmap(tmp_path / "tokens.bin", mode="r"))


def test_dali_is_known_not_to_expand_the_home_folder():
    (card,) = cards_for("RuntimeError: [local_file.cc:89] File mapping failed:~/birds/a b.jpg")
    assert evidence(card)["File"] == "~/birds/a b.jpg"
    assert "expanduser" in card.fixes[0].code


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "state"), [(Path.unlink, "missing"), (lambda path: path.write_bytes(b""), "empty (0 bytes)")]
)
def test_the_card_tells_apart_what_real_dali_does_not(tmp_path, spoil, state):
    dali = pytest.importorskip("nvidia.dali")
    image = tmp_path / "heron" / "1.jpg"
    image.parent.mkdir()
    image.write_bytes(b"pixels")
    pipeline = dali.Pipeline(batch_size=1, num_threads=1, device_id=None)
    with pipeline:
        pipeline.set_outputs(*dali.fn.readers.file(file_root=str(tmp_path)))
    pipeline.build()
    spoil(image)
    card = card_from(pipeline.run)

    assert card.id == "file-mapping-failed"
    assert evidence(card)["File"] == str(image)
    assert evidence(card)["The file now"] == state
