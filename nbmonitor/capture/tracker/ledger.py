"""Gathers a run's points into blocks on their way to its sink."""

import time
from collections import defaultdict

import numpy as np

from nbmonitor.capture.observations import Logged, Sink, value_of
from nbmonitor.capture.tracker import wording
from nbmonitor.store.limits import MAX_POINTS_IN_A_LINE
from nbmonitor.store.records import Description, Event, Origin, Points, Status, StatusChange

# Smaller moves of the system clock are ignored, so that times never run backwards by a rounding error.
_CLOCK_TOLERANCE_SECONDS = 0.05

Row = list[float]  # step, time, weight, then a value for each name


class Ledger:
    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self.status: Status | None = None
        self.last_step: int | None = None
        self._rows: dict[tuple[Origin, tuple[str, ...]], list[Row]] = defaultdict(list)
        self._said: set[object] = set()
        self._described: set[str] = set()
        self._log_counts: dict[str, int] = defaultdict(int)
        self._clock_offset = time.time() - time.perf_counter()

    def add(self, step: int, when: float, values: dict[str, float], weight: float = 1.0) -> None:
        self._rows["captured", tuple(values)].append([step, when, weight, *values.values()])

    def log(self, logged: Logged) -> None:
        step = self.last_step if logged.step is None else logged.step
        values = [value_of(value) for value in logged.values]
        if step is not None:
            self._rows["logged", logged.names].append([step, logged.time, 1.0, *values])
            return
        counts = [self._log_counts[name] for name in logged.names]
        for name in logged.names:
            self._log_counts[name] += 1
        if len(set(counts)) == 1:
            self._rows["logged", logged.names].append([counts[0], logged.time, 1.0, *values])
            return
        for name, count, value in zip(logged.names, counts, values, strict=True):
            self._rows["logged", (name,)].append([count, logged.time, 1.0, value])

    def describe(self, name: str, text: str, *, inferred: bool = False) -> None:
        if (name, text) not in self._said:
            self._said.add((name, text))
            self._described.add(name)
            self.sink.append(Description(name, "captured", text, inferred))

    def explain_absence(self, name: str, reason: str) -> None:
        if name not in self._said:
            self._said.add(name)
            self.sink.append(wording.absence(name, reason))

    def event(self, kind: str, step: int, when: float, **details: object) -> None:
        self.sink.append(Event(kind, step, when + self._clock_offset, details))

    def set_status(self, status: Status, when: float | None = None) -> None:
        if status != self.status:
            self.flush()
            self.status = status
            self.sink.append(StatusChange(time.time() if when is None else when + self._clock_offset, status))

    def flush(self) -> None:
        if not self._rows:
            return
        offset = time.time() - time.perf_counter()
        if abs(offset - self._clock_offset) > _CLOCK_TOLERANCE_SECONDS:
            self._clock_offset = offset
        blocks, self._rows = self._rows, defaultdict(list)
        for (origin, names), rows in blocks.items():
            for name in names if origin == "captured" else ():
                if name not in self._described:
                    self.describe(name, wording.describe_step_series(name))
            for start in range(0, len(rows), MAX_POINTS_IN_A_LINE):
                steps, times, weights, *columns = np.array(
                    rows[start : start + MAX_POINTS_IN_A_LINE], float
                ).T
                values = dict(zip(names, columns, strict=True))
                kept = weights if np.count_nonzero(weights != 1) else None
                self.sink.append(
                    Points(origin, steps.astype(np.int64), times + self._clock_offset, values, kept)
                )
