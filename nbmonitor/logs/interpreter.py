"""Follows a job through its lines, and puts each value on its curve."""

import math
from collections.abc import Hashable

from nbmonitor.logs.clock import Clock
from nbmonitor.logs.context import Context
from nbmonitor.logs.curves import Curves
from nbmonitor.logs.labels import CORE
from nbmonitor.logs.passes import Passes, Place
from nbmonitor.logs.plans import Plan, kind_of, make_plan
from nbmonitor.logs.repeats import Repeats
from nbmonitor.logs.shapes import Doubt, Heading, Numbers, Report, Resumption, ScaleChange, Shape
from nbmonitor.logs.signs import is_stray, shows_results, shows_training
from nbmonitor.logs.sources import TrainingSources
from nbmonitor.logs.templates import whole
from nbmonitor.logs.vocabulary import Split
from nbmonitor.store.records import Description, Event

_MOST_PLANS = 4096
_MOST_SKIPS_A_LINE = 1000


class Interpreter:
    def __init__(self) -> None:
        self.now = 0.0
        self.curves = Curves()
        self.events: list[Event] = []
        self.clock = Clock(self._end_epoch, self._rewind)
        self.looks_like_training = False
        self.has_results = False  # until then, what was read may be a setting
        self.doubts: dict[str, str] = {}
        self._context = Context(self.clock)
        self._sources = TrainingSources(self.curves)
        self._passes = Passes(self.curves, self.clock)
        self._plans: dict[tuple[Report, Split | None], Plan] = {}
        self._needs_context: dict[Report, bool] = {}
        self._first_ranks: dict[Hashable, int] = {}
        self._lead: tuple[int, Hashable] = (0, None)  # the fineness and kind of the lines that set the clock
        self._lead_has_epochs = False
        self._repeats = Repeats()
        self._bar_count: int | None = None
        self._lines_not_understood = 0
        self._overflows_announced = 0
        self._epoch_seems_over = False
        self._has_seen_part_of_an_epoch = False

    def take(self, shape: Shape | None, numbers: Numbers, rank: int | None) -> None:
        if shape is None:
            self._lines_not_understood += 1
            return
        if rank is not None:
            kind = (
                (kind_of(shape), shape.fields[0].split) if isinstance(shape, Report) else type(shape).__name__
            )
            if self._first_ranks.setdefault(kind, rank) != rank:
                return
        if isinstance(shape, Report):
            self._take_report(shape, numbers)
        elif isinstance(shape, Heading):
            self._context.announce(shape.split, _whole_at(numbers, shape.epoch))
            self._bar_count = _whole_at(numbers, shape.count)
            self._lines_not_understood = 0
        elif isinstance(shape, ScaleChange):
            self._take_scale_change(shape, numbers)
        elif isinstance(shape, Resumption):
            self.clock.was_resumed = self.clock.moves > 0
        elif isinstance(shape, Doubt):
            self.doubts.setdefault(shape.reason, f"the line {''.join(numbers)[:200]!r} {shape.reason}.")

    def finish(self) -> None:
        self.curves.unsettled = ()
        clock, announced = self.clock, self._context.epoch
        is_through = clock.total is not None and clock.count is not None and clock.count >= clock.total - 1
        has_next = None not in (announced, clock.epoch) and announced == (clock.epoch or 0) + 1
        clock.end_epoch(complete=self._epoch_seems_over or is_through or has_next)

    def _take_report(self, report: Report, numbers: Numbers) -> None:
        epoch = count = total = None
        if report.epoch is not None:
            epoch = whole(numbers[report.epoch])
            if report.has_partial_epochs and epoch is not None:
                epoch = self._epoch_at(float(numbers[report.epoch]))
        if report.count is not None:
            count, total = whole(numbers[report.count]), _whole_at(numbers, report.total)
            if report.count_factor > 1 and count is not None:
                count = whole(f"{float(numbers[report.count].replace(',', '')) * report.count_factor:.0f}")
        elif epoch is None and is_stray(
            report, numbers, self.clock.moves, self._context.epoch, self._lines_not_understood
        ):
            return
        needs_context = self._needs_context.get(report)
        if needs_context is None:
            needs_context = self._needs_context[report] = any(
                field.split is None and field.label.metric in (None, *CORE) for field in report.fields
            )
        unnamed = self._context.split_of(report, epoch, count, total) if needs_context else "train"
        plan = self._plans.get((report, unnamed)) or self._plan(report, unnamed)
        self._lines_not_understood = 0
        if plan.fractions:
            plan.settle_units(numbers)
        self.curves.unsettled = ()
        if plan.training and self._repeats.is_news(report, plan, numbers, self.clock):
            self._train(report, plan, numbers, epoch, count, total)
        if plan.held_out and not self._repeats.is_old_evaluation(report, plan, numbers):
            self._evaluate(report, plan, numbers, unnamed, Place(epoch, count, total))
        if plan.loss_scale is not None and not plan.held_out:
            self._add_scale(float(numbers[plan.loss_scale]))
        if not self.has_results:
            self.has_results = shows_results(report, plan)
        if report.skipped is not None:
            skips = min(whole(numbers[report.skipped]) or 0, _MOST_SKIPS_A_LINE) - self._overflows_announced
            self.events += [Event("overflow", self.clock.step, self.now)] * skips
            self._overflows_announced = 0
        if report.is_bar and count is not None and (total is None or count < total):
            self.curves.unsettled = plan.curves

    def _epoch_at(self, epochs: float) -> int:
        """At 0.25 epochs a job is in its first. But 0.0, 1.0 and 2.0 alone are a data frame's counter."""
        if not (self._has_seen_part_of_an_epoch or epochs.is_integer()):
            self._has_seen_part_of_an_epoch = True
            self.clock.call_epoch_zero_one()
        return max(math.ceil(epochs), 1) if self._has_seen_part_of_an_epoch else int(epochs)

    def _plan(self, report: Report, unnamed: Split | None) -> Plan:
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
            self._needs_context.clear()
        plan = self._plans[report, unnamed] = make_plan(report, unnamed, self._sources, self._passes)
        return plan

    def _train(
        self,
        report: Report,
        plan: Plan,
        numbers: Numbers,
        epoch: int | None,
        count: int | None,
        total: int | None,
    ) -> None:
        clock = self.clock
        if plan.fineness:
            self._context.note_training(plan.kind)
            if plan.fineness > self._lead[0]:
                self._lead = (plan.fineness, plan.kind)
                clock.count = None
        is_redraw = False
        if plan.fineness == self._lead[0] and plan.fineness and (count is None or plan.kind == self._lead[1]):
            printed = self._context.epoch if epoch is None else epoch
            self._lead_has_epochs = printed is not None
            if count is not None:
                is_redraw = not clock.go_to_count(printed, count, total, report) and report.count_factor == 1
                self._epoch_seems_over = False
            else:
                self._go_without_count(report, numbers, printed)
        elif count is not None and not report.is_bar:
            is_redraw = count == clock.step
            clock.reach(count)
        elif epoch is not None and not self._lead_has_epochs and plan.fineness:
            clock.name_past_epoch(epoch)
        elif not plan.fineness and self._lead[0] < 2 and epoch is not None:
            clock.go_to_epoch(epoch)
        step = clock.step
        for _, source in plan.training:
            if source.curve.last_step >= step and (source.is_shown or source.spare):
                if is_redraw:
                    source.drop_from(step)
                elif source.is_shown:
                    step = clock.step = source.curve.last_step + 1
        for field, source in plan.training:
            source.add(step, float(numbers[field.value]) if field.out_of is None else field.ratio(numbers))
        if not self.looks_like_training:
            self.looks_like_training = shows_training(report, plan, self._context.epoch is not None)

    def _go_without_count(self, report: Report, numbers: Numbers, epoch: int | None) -> None:
        clock = self.clock
        self._epoch_seems_over = epoch != clock.epoch and report.epoch is not None
        clock.go_to_epoch(epoch)
        if report.has_partial_epochs and report.epoch is not None:
            self._epoch_seems_over = float(numbers[report.epoch]) == epoch
            clock.reach(self._bar_count or 0)  # Hugging Face prints the step only in its bar

    def _evaluate(
        self, report: Report, plan: Plan, numbers: Numbers, unnamed: Split | None, at: Place
    ) -> None:
        clock = self.clock
        epoch, count, total = at
        is_running = (
            count is not None and not plan.training and not self._counts_training(report, count, total)
        )
        if count is not None and not is_running and not plan.training:
            clock.reach(count)
        epoch = self._context.epoch if epoch is None else epoch
        if report.has_partial_epochs and report.epoch is not None:
            count = whole(str(float(numbers[report.epoch]) * 1e6))
        place = Place(epoch, None, count) if is_running else Place(epoch, count, None)
        for field, source in plan.held_out:
            index = field.mean if is_running and field.mean is not None else field.value
            self._passes.add(source, field.ratio(numbers) if field.out_of else float(numbers[index]), place)
        if not plan.fineness:
            self._context.note_evaluation(report, plan.held_out[-1][0].split or unnamed, not is_running)
            if (
                report.epoch is not None
                and epoch is not None
                and not self._lead_has_epochs
                and not is_running
            ):
                clock.name_past_epoch(epoch)
        if is_running and count is not None and (total is None or count < total - 1):
            self.curves.unsettled = plan.curves
        is_partial = report.has_partial_epochs and self._has_seen_part_of_an_epoch
        if not is_partial and (clock.total is None or clock.is_near_total):
            self._epoch_seems_over = True
        if report.epoch is not None and plan.held_out[0][1].count > 1:
            self.looks_like_training = True

    def _counts_training(self, report: Report, count: int, total: int | None) -> bool:
        """Whether the counter on an evaluation's line is the training's step, and not the pass's batch."""
        if report.counter == "global":
            return True
        if report.counter == "bare" and total is None and not self.clock.moves:
            return not report.is_bar  # a booster's rounds
        if report.counter != "step" or report.is_bar or any(field.mean for field in report.fields):
            return False
        return self.clock.count is None or (
            count >= self.clock.count - 1 and total in (None, self.clock.total)
        )

    def _take_scale_change(self, change: ScaleChange, numbers: Numbers) -> None:
        self.events.append(Event(change.kind, self.clock.step, self.now))
        self._overflows_announced += change.kind == "overflow"
        self.looks_like_training = True
        if change.scale is not None:
            self._add_scale(float(numbers[change.scale]))

    def _add_scale(self, scale: float) -> None:
        curve = self.curves.named("train/loss_scale")
        if curve.description is None:
            text = "Read from text: the loss scale in each report, and the new scale after each overflow."
            curve.description = Description(curve.name, "printed", text)
        curve.add(max(self.clock.step, curve.last_step), scale)

    def _end_epoch(self, step: int, number: int, complete: bool) -> None:
        self.events.append(Event("epoch", step, self.now, {"epoch": number, "complete": complete}))

    def _rewind(self, step: int) -> None:
        self._sources.drop_from(step)
        self.curves.drop_from(step)


def _whole_at(numbers: Numbers, index: int | None) -> int | None:
    return None if index is None else whole(numbers[index])
