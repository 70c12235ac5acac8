"""Tells what a file really is from its first and last bytes, whatever its name says."""

import math
import re
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from nbmonitor.diagnose.wording import size

Flaw = Literal["missing", "empty", "cut short", "web page", "lfs pointer", "macos metadata", "other format"]

_END = 4096  # bytes read from each end


class Verdict(NamedTuple):
    description: str
    flaw: Flaw | None = None


class _Format(NamedTuple):
    name: str
    suffixes: str
    magic: bytes  # a regular expression
    is_whole: Callable[[bytes, bytes, int], bool] = lambda head, tail, length: True


def _declared_length(start: int, extra: int) -> Callable[[bytes, bytes, int], bool]:
    # A stream that was written to a pipe declares the largest length there is.
    return lambda head, _, length: (
        not length < int.from_bytes(head[start : start + 4], "little") + extra < 2**31
    )


def _whole_array(head: bytes, _tail: bytes, length: int) -> bool:
    header = re.search(rb"'descr': '.[biufc](\d+)'.*?'shape': \(([\d, ]*)\).*?\n", head, re.DOTALL)
    if header is None:
        return b"\n" in head[10:]
    return length >= header.end() + int(header[1]) * math.prod(map(int, re.findall(rb"\d+", header[2])))


def _whole_jpeg(_head: bytes, tail: bytes, _length: int) -> bool:
    """Cameras append data after the end marker, but compressed pixels never hold a bare 0xFF."""
    last_scan = tail.rpartition(b"\xff\xda")[2]
    return b"\xff\xd9" in last_scan or re.search(rb"\xff[^\x00\xd0-\xd7\xc4]", last_scan) is not None


_FORMATS = (
    _Format("a JPEG image", ".jpg .jpeg", rb"\xff\xd8\xff", _whole_jpeg),
    _Format("a PNG image", ".png", rb"\x89PNG", lambda _, tail, __: b"IEND" in tail),
    _Format("a GIF image", ".gif", rb"GIF8", lambda _, tail, __: tail.rstrip(b"\0").endswith(b";")),
    _Format("a WebP image", ".webp", rb"RIFF....WEBP", _declared_length(4, 8)),
    _Format("a BMP image", ".bmp", rb"BM....\0\0\0\0", _declared_length(2, 0)),
    _Format("a TIFF image", ".tif .tiff", rb"II[*+]\0|MM\0[*+]"),
    _Format("a HEIC or AVIF image", ".heic .avif", rb"....ftyp(?:hei|mif1|avif)"),
    _Format("an MP4 container", ".mp4 .m4a .mov", rb"....(?:ftyp|moov|mdat|wide)"),
    _Format("WAV audio", ".wav", rb"RIFF....WAVE", _declared_length(4, 8)),
    _Format("FLAC audio", ".flac", rb"fLaC"),
    _Format("Ogg audio", ".ogg .opus", rb"OggS"),
    _Format("MP3 audio", ".mp3", rb"ID3|\xff[\xe2-\xfb]"),
    _Format("a NumPy array", ".npy", rb"\x93NUMPY", _whole_array),
    _Format("a zip archive", ".zip .npz .pt .pth", rb"PK\x03\x04", lambda _, tail, __: b"PK\x05\x06" in tail),
    _Format("a pickle", ".pkl .pickle .pt .pth", rb"\x80[\x02-\x05]"),
    _Format("a gzip archive", ".gz", rb"\x1f\x8b"),
    _Format("an HDF5 file", ".h5 .hdf5", rb"\x89HDF"),
    _Format("a PDF document", ".pdf", rb"%PDF"),
)


def identify(path: str) -> Verdict:
    file = Path(path)
    if not file.exists():
        return Verdict(
            f"a link to {file.readlink()}, which is gone" if file.is_symlink() else "missing", "missing"
        )
    status = file.stat()
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would block
        return Verdict("a folder" if file.is_dir() else "not a regular file")
    with file.open("rb") as stream:
        head = stream.read(_END)
        stream.seek(max(0, status.st_size - _END))
        tail = stream.read(_END)
    return _judge(file.suffix.lower(), head, tail, status.st_size)


def _judge(suffix: str, head: bytes, tail: bytes, length: int) -> Verdict:
    if not head:
        return Verdict("empty (0 bytes)", "empty")
    if head.startswith(b"version https://git-lfs"):
        return Verdict(f"a Git LFS pointer of {size(length)}, not the data itself", "lfs pointer")
    if head.startswith(b"\0\x05\x16\x07"):
        return Verdict(f"macOS metadata about another file ({size(length)})", "macos metadata")
    if re.match(rb"(?i)(?:\xef\xbb\xbf)?\s*<(?:!doctype html|html|head)", head) and "htm" not in suffix:
        title = re.search(rb"(?is)<title>(.{1,200}?)</title>", head)
        titled = f", titled {title[1].strip().decode(errors='replace')!r}" if title else ""
        return Verdict(f"an HTML page of {size(length)}{titled}", "web page")

    promised = any(suffix in known.suffixes.split() for known in _FORMATS)
    found = next((known for known in _FORMATS if re.match(known.magic, head, re.DOTALL)), None)
    if found and not found.is_whole(head, tail, length):
        return Verdict(f"{found.name} that is cut short at {size(length)}", "cut short")
    if found:
        # Decoders go by content, so a PNG named .jpg is worth a mention but is rarely the fault.
        misnamed = promised and suffix not in found.suffixes.split()
        return Verdict(f"{found.name} of {size(length)}" + f", although its name ends in {suffix}" * misnamed)
    if not promised:
        return Verdict(f"a file of {size(length)}")
    if not any(head) and not any(tail):
        return Verdict(f"{size(length)} that begin and end with zeros only", "empty")
    return Verdict(f"not a {suffix} file: its {size(length)} begin with {head[:40]!r}", "other format")
