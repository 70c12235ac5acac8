"""Turns the counters that a log prints into one rising step, and notes where epochs end."""

from collections.abc import Callable

from nbmonitor.logs.shapes import Report

# Past this many epochs only every hundredth gets an event, so that memory stays small.
_EPOCHS_IN_FULL = 10_000


class Clock:
    """A counter that runs through the whole job is the step as printed. One that starts again is added up."""

    def __init__(self, on_epoch: Callable[[int, int, bool], None], on_rewind: Callable[[int], None]) -> None:
        self.step = 0
        self.moves = 0  # how often training has gone on
        self.epoch: int | None = None  # as printed, like `count` and `total`
        self.count: int | None = None
        self.total: int | None = None
        self.was_resumed = False
        self._on_epoch = on_epoch
        self._on_rewind = on_rewind
        self._offset = 0
        self._stride = 1
        self._first_count = 0
        self._first_epoch: int | None = None
        self._offsets: dict[int, int] = {}  # for each epoch, the step of its count 0
        self._shift = 0  # from a printed epoch to its number
        self._epochs_ended = 0

    @property
    def epoch_number(self) -> int | None:
        return None if self.epoch is None else self.epoch + self._shift

    @property
    def is_near_total(self) -> bool:
        return self.count is not None and self.total is not None and self.count + self._stride >= self.total

    def tick(self) -> None:
        self.step += 1

    def reach(self, count: int) -> None:
        """Another kind of line has printed a step."""
        if self._offset == 0:
            self.step = max(self.step, count)

    def go_to_count(self, epoch: int | None, count: int, total: int | None, report: Report) -> bool:
        """Return False where the job is still at the same place."""
        last = self.count
        if last is None:
            self._first_count = count
            self._offset = 0
            self._enter(epoch, restart=False)
        elif epoch == self.epoch or epoch is None:
            if count > last:
                self._stride = count - last
            elif count == last:
                return False
            elif self._is_new_lap(count, report):
                self._start_lap(count)
            else:
                self._rewind(self._offset + count)
        elif self.epoch is None or epoch > self.epoch or self._is_new_training(epoch, count, report):
            self.end_epoch(complete=True)
            if count <= last and report.counter != "global":
                self._start_lap(count)
            elif count <= last:
                self._offset = self.step + 1
            self._enter(epoch, restart=False)
        else:
            self._offset = self._offsets.get(epoch, self._offset)
            self._enter(epoch, restart=True)
            self._rewind(self._offset + count)
        self.count, self.total, self.was_resumed = count, total, False
        self.step = max(self.step, self._offset + count)
        self.moves += 1
        return True

    def go_to_epoch(self, epoch: int | None) -> None:
        """For lines that count nothing finer."""
        if epoch is not None and (epoch != self.epoch or self.was_resumed):
            is_back = self.epoch is not None and epoch <= self.epoch and epoch in self._offsets
            if is_back and (self.was_resumed or epoch != self._first_epoch):
                self._rewind(self._offsets[epoch])
                self.step += 1
            else:
                is_back = False
                self.end_epoch(complete=True)
                self.step = max(self.step + (self.moves > 0), epoch)
            self._offset = self.step
            self._enter(epoch, restart=is_back)
            self._offset = 0
        self.was_resumed = False
        self.moves += 1

    def call_epoch_zero_one(self) -> None:
        """What was printed as epoch 0.0 has turned out to be the start of epoch 1."""
        if self.epoch == 0:
            self.epoch = self._first_epoch = 1
            self._shift -= 1
            self._offsets = {1: self._offsets[0]}

    def name_past_epoch(self, epoch: int) -> None:
        """A summary names the epoch that lines without one have just been through."""
        if epoch != self.epoch:
            self._enter(epoch, restart=False)
            self.end_epoch(complete=True)

    def end_epoch(self, complete: bool) -> None:
        number = self.epoch_number
        if number is not None and number > self._epochs_ended:
            self._epochs_ended = number - (not complete)
            if len(self._offsets) < _EPOCHS_IN_FULL > number - (self._first_epoch or 0) or number % 100 == 0:
                self._on_epoch(self.step, number, complete)

    @property
    def epochs_ended(self) -> int:
        return max(self._epochs_ended, (self.epoch_number or 1) - 1)

    def _enter(self, epoch: int | None, restart: bool) -> None:
        if epoch is None:
            return
        if self.epoch is None:
            self._first_epoch, self._shift = epoch, int(epoch == 0)
        elif epoch < self.epoch and not restart:  # a second `fit`, or the next fold
            self._first_epoch, self._shift = epoch, self.epoch + self._shift + 1 - epoch
            self._offsets.clear()
        if len(self._offsets) >= 2 * _EPOCHS_IN_FULL:
            self._offsets = dict(list(self._offsets.items())[_EPOCHS_IN_FULL:])
        self.epoch = epoch
        self._offsets[epoch] = self._offset

    def _is_new_lap(self, count: int, report: Report) -> bool:
        """Whether a counter that went back has begun another pass, or else the job was restarted."""
        if self.was_resumed:
            return False
        if report.is_bar or (self.is_near_total and report.counter != "global"):
            return True
        if self.epoch is not None and self.epoch != self._first_epoch and report.epoch is not None:
            return False
        return count <= self._first_count or report.counter == "batch"

    def _is_new_training(self, epoch: int, count: int, report: Report) -> bool:
        first = self._first_epoch or 0
        is_at_start = epoch < first or (epoch == first and (report.is_bar or count <= self._first_count))
        return is_at_start and not self.was_resumed

    def _start_lap(self, count: int) -> None:
        lap_end = self._offset + self.total if self.total is not None else self.step
        self._offset = max(lap_end, self.step + (count == 0))

    def _rewind(self, step: int) -> None:
        self._on_rewind(step)
        self.step = step - 1
