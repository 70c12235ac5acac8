"""Where the points of a series come from, when several lines print it or its unit is not said."""

from collections.abc import Hashable
from dataclasses import replace

from nbmonitor.logs.curves import Curve, Curves
from nbmonitor.logs.fields import ACCURACIES
from nbmonitor.logs.shapes import Field
from nbmonitor.store.records import Description

_REMEMBERED_POINTS = 256


class Unit:
    """Turns an accuracy or an error into percent. Without a % sign it is a fraction until it passes 1."""

    def __init__(self, field: Field) -> None:
        self.is_fraction = not field.is_percent
        self.is_error = field.label.is_error

    def percent(self, value: float) -> float:
        if self.is_fraction:
            value *= 100
        if self.is_error:
            value = 100 - value
        # 0.07 is 7%, and not 7.000000000000001%. `round(value, 12)` takes several times as long.
        return round(value * 1e12) / 1e12 if -1e3 < value < 1e3 else value


class Source:
    """One printed name on one kind of line."""

    def __init__(self, field: Field, curve: Curve, rank: int, contest: "Contest | None") -> None:
        self.field = field
        self.curve = curve
        self.rank = rank
        self.unit = Unit(field) if (field.label.metric or field.label.resembles) in ACCURACIES else None
        self.is_shown = contest is None
        self.spare: Curve | None = None  # takes the points while another source has the curve
        self.points: list[tuple[int, float]] = []  # the first ones, for if it takes the curve over
        self.count = 0
        self._contest = contest

    def add(self, step: int, value: float) -> None:
        if self.unit is not None:
            value = self.unit.percent(value)
        self.count += 1
        if self.count <= _REMEMBERED_POINTS:
            self.points.append((step, value))
            if self._contest is not None and not self.is_shown:
                self._contest.consider(self)
                if self.is_shown:
                    return
        if self.is_shown:
            self.curve.add(step, value)
        elif self.spare is not None:
            self.spare.add(step, value)

    def drop_from(self, step: int) -> None:
        while self.points and self.points[-1][0] >= step and self.count <= _REMEMBERED_POINTS:
            self.points.pop()
            self.count -= 1
        if self.is_shown:
            self.curve.drop_from(step)
        elif self.spare is not None:
            self.spare.drop_from(step)

    def prove_percent(self) -> None:
        if self.unit is None or not self.unit.is_fraction:
            return
        self.unit.is_fraction = False
        if not self.unit.is_error:  # an error falls, so its first value has shown its unit
            self.points = [(step, value / 100) for step, value in self.points]
            if self.is_shown and self.count:
                self.curve.rescale(0.01)
        if self.is_shown:
            self.describe()

    def describe(self) -> None:
        text = f"Read from text, where it is printed as `{self.field.label.printed}`."
        if self.unit is not None and self.unit.is_fraction:
            text += " Taken for a fraction, since no value is above 1, and shown in percent."
        if self.unit is not None and self.unit.is_error:
            text += " The accuracy is 100 minus that error."
        is_guess = self.field.label.resembles is not None or (
            self.field.split is None and not self.curve.name.startswith("train/")
        )
        self.curve.description = Description(self.curve.name, "printed", text, inferred=is_guess)


class Contest:
    """A training series shows one source: the finest, or of equals the one that prints most often.

    Mixing each step's loss with each epoch's mean would draw a curve that the job never had. One stray
    line does not take a long curve away.
    """

    def __init__(self) -> None:
        self._winner: Source | None = None

    def consider(self, source: Source) -> None:
        old = self._winner
        if old is not None:
            if (source.rank, source.count) <= (old.rank, old.count) or source.count == 1 < old.count - 2:
                return
            old.is_shown = False
            if old.spare is not None and not old.spare.steps and old.spare.last_step < 0:
                for point in old.points:
                    old.spare.add(*point)
        self._winner, source.is_shown = source, True
        source.curve.drop_from(0)
        source.describe()
        for point in source.points:
            source.curve.add(*point)


class TrainingSources:
    def __init__(self, curves: Curves) -> None:
        self._curves = curves
        self._contests: dict[str, Contest] = {}
        self._sources: dict[Hashable, Source] = {}

    def source(self, field: Field, kind: Hashable, fineness: int) -> Source | None:
        label = field.label
        if label.resembles and f"train/{label.own_name}" in self._contests:  # one part of several, elsewhere
            label = replace(label, resembles=None)
        name = f"train/{label.metric or label.resembles or label.own_name}"
        key = (name, label.printed.lower(), kind)
        if key not in self._sources:
            if not self._curves.has_room_for(name):
                return None
            contest = self._contests.setdefault(name, Contest())
            source = self._sources[key] = Source(field, self._curves.named(name), 0, contest)
            if label.resembles:
                source.spare = self._curves.named(f"train/{label.own_name}")
                text = f"Read from text, where it is printed as `{label.printed}`."
                source.spare.description = Description(source.spare.name, "printed", text)
        source = self._sources[key]
        rank = 8 * (label.resembles is None) + 2 * fineness + ("epoch" not in label.own_name)
        source.rank = max(source.rank, rank)
        return source

    def drop_from(self, step: int) -> None:
        for source in self._sources.values():
            source.drop_from(step)
