"""Gathers points until they are asked for, and takes back those that prove wrong."""

from bisect import bisect_left

import numpy as np

from nbmonitor.store.records import Description, Floats, Points, Record, Revision

_MOST_SERIES = 200


class Curve:
    """The points of one series, in order of step."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.steps: list[int] = []
        self.values: list[float] = []
        self.last_step = -1
        self.last_value = float("nan")
        self.description: Description | None = None
        self._described: Description | None = None
        self._last_step_given = -1
        self._revision: Revision | None = None

    def add(self, step: int, value: float) -> None:
        self.steps.append(step)
        self.values.append(value)
        self.last_step, self.last_value = step, value

    def drop_from(self, step: int) -> None:
        if step > self.last_step:
            return
        kept = bisect_left(self.steps, step)
        del self.steps[kept:], self.values[kept:]
        self.last_step = step - 1
        if step <= self._last_step_given:
            self._last_step_given = step - 1
            self._revision = Revision(
                self.name, "printed", self._revision.factor if self._revision else 1.0, step
            )

    def rescale(self, factor: float) -> None:
        self.values[:] = [value * factor for value in self.values]
        if self._last_step_given >= 0:
            before = self._revision or Revision(self.name, "printed")
            self._revision = Revision(self.name, "printed", before.factor * factor, before.drop_from_step)

    def take(self, keep_last: bool) -> tuple[list[Record], list[int], list[float]]:
        """What must precede the new points, and their steps and values."""
        end = max(len(self.steps) - keep_last, 0)
        steps, values = self.steps[:end], self.values[:end]
        del self.steps[:end], self.values[:end]
        notes: list[Record] = [self._revision] if self._revision else []
        self._revision = None
        if steps:
            self._last_step_given = steps[-1]
            if self.description is not None and self.description != self._described:
                notes.append(self.description)
                self._described = self.description
        return notes, steps, values


class Curves:
    def __init__(self) -> None:
        self.by_name: dict[str, Curve] = {}
        # A bar may redraw its step and a pass may go on, so the last points of these wait.
        self.unsettled: tuple[Curve, ...] = ()

    def named(self, name: str) -> Curve:
        if name not in self.by_name:
            self.by_name[name] = Curve(name)
        return self.by_name[name]

    def has_room_for(self, name: str) -> bool:
        return name in self.by_name or len(self.by_name) < _MOST_SERIES

    def drop_from(self, step: int) -> None:
        for curve in self.by_name.values():
            curve.drop_from(step)

    def take(self, now: float) -> list[Record]:
        records: list[Record] = []
        blocks: dict[tuple[int, ...], dict[str, Floats]] = {}
        for curve in self.by_name.values():
            notes, steps, values = curve.take(keep_last=curve in self.unsettled)
            records += notes
            if steps:
                blocks.setdefault(tuple(steps), {})[curve.name] = np.array(values, np.float64)
        for shared_steps, columns in blocks.items():
            times = np.broadcast_to(np.float64(now), len(shared_steps))
            records.append(Points("printed", np.array(shared_steps, np.int64), times, columns))
        return records
