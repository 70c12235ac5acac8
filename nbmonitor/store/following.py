"""Follows a stored run, and remembers where in its files each range of steps lies."""

import math
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nbmonitor.store.codec import decode
from nbmonitor.store.digest import Digest
from nbmonitor.store.folders import record_files
from nbmonitor.store.gathering import gathered
from nbmonitor.store.names import LAYER_PREFIX, SYSTEM_PREFIX
from nbmonitor.store.reader import whole_lines
from nbmonitor.store.records import Points, Record, Revision

_STRETCH_BYTES = 256 * 1024
_KEPT_EXCERPTS = 4
# A file's header and the run's name are read even when the time is up.
_OPENING_LINES = 2


class Selection(NamedTuple):
    first_step: float = -math.inf
    last_step: float = math.inf
    rank: int | None = None


@dataclass
class _Stretch:
    """Neighbouring lines of a file, and the steps that they say something about."""

    start: int
    end: int
    first_step: float = math.inf
    last_step: float = -math.inf

    def cover(self, record: Record) -> None:
        if isinstance(record, Points):
            self.first_step = min(self.first_step, int(record.steps.min()))
            self.last_step = max(self.last_step, int(record.steps.max()))
        elif isinstance(record, Revision):
            self.first_step, self.last_step = -math.inf, math.inf


class FollowedRun:
    """Any thread may call it, and each call costs only what is new."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.digest = Digest(folder.name)
        self._stretches: dict[Path, list[_Stretch]] = defaultdict(lambda: [_Stretch(0, 0)])
        self._excerpts: OrderedDict[Selection, tuple[Digest, dict[Path, int]]] = OrderedDict()
        self._reading = threading.Lock()
        self.is_whole = False  # whether it has ever been read to its end

    def catch_up(self, deadline: float | None = None) -> bool:
        """Read until the end, or until `time.monotonic()` passes the deadline. Return whether all is read."""
        if not self._reading.acquire(timeout=-1 if deadline is None else max(0, deadline - time.monotonic())):
            return False
        try:
            ends = [self._read(path, deadline or math.inf) for path in record_files(self.folder)]
            self.is_whole = self.is_whole or all(ends)
            return all(ends)
        finally:
            self._reading.release()

    def is_ahead_of(self, measure: Callable[[], dict[str, int]]) -> bool:
        """Whether a file is now shorter than what was read of it, as after it was deleted and begun again."""
        ends = {path.name: read[-1].end for path, read in list(self._stretches.items())}
        sizes = measure()  # afterwards, since another thread may be reading on
        return any(sizes.get(name, 0) < end for name, end in ends.items())

    def excerpt(self, selection: Selection) -> Digest:
        """The selected points alone, and so in more detail. Layers and the machine are left out."""
        with self._reading:
            digest, offsets = self._excerpts.pop(selection, (Digest(self.folder.name), {}))
            for path, stretches in self._stretches.items():
                if selection.rank in (None, self.digest.outline.ranks.get(path.stem)):
                    records = _selected(path, stretches, offsets.get(path, 0), selection)
                    for record in gathered(records):
                        digest.add(path.stem, record)
                    offsets[path] = stretches[-1].end
            self._excerpts[selection] = digest, offsets
            if len(self._excerpts) > _KEPT_EXCERPTS:
                self._excerpts.popitem(last=False)
            return digest

    def _read(self, path: Path, deadline: float) -> bool:
        stretches, is_cut_short = self._stretches[path], False

        def records() -> Iterator[Record]:
            nonlocal is_cut_short
            for count, line in enumerate(whole_lines(path, stretches[-1].end)):
                if is_cut_short := count >= _OPENING_LINES and time.monotonic() > deadline:
                    return
                record = decode(line)
                if stretches[-1].end - stretches[-1].start > _STRETCH_BYTES:
                    stretches.append(_Stretch(stretches[-1].end, stretches[-1].end))
                stretches[-1].end += len(line)
                if record is None:
                    self.digest.damaged_lines += 1
                else:
                    stretches[-1].cover(record)
                    yield record

        for record in gathered(records()):
            self.digest.add(path.stem, record)
        return not is_cut_short


def _selected(path: Path, stretches: list[_Stretch], offset: int, selection: Selection) -> Iterator[Record]:
    first, last, _ = selection
    for stretch in stretches:
        if stretch.end <= offset or stretch.last_step < first or stretch.first_step > last:
            continue
        at = max(offset, stretch.start)
        for line in whole_lines(path, at):
            record = decode(line)
            if isinstance(record, Revision):
                yield record
            elif (
                isinstance(record, Points)
                and (kept := (record.steps >= first) & (record.steps <= last)).any()
            ):
                drawn = (name for name in record.values if not name.startswith((LAYER_PREFIX, SYSTEM_PREFIX)))
                values = {name: record.values[name][kept] for name in drawn}
                yield Points(record.origin, record.steps[kept], record.times[kept], values)
            if (at := at + len(line)) >= stretch.end:
                break
