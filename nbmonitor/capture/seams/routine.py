"""A shortcut for the steps of a plain loop. Between torch's operations our code runs from cold caches.

Once a loop has repeated "classification loss, backward, optimizer step" a few times, such a step becomes one
observation. Anything else ends the routine, and the step under way is handed back to the seams.
"""

import sys
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbmonitor.capture import stopping
from nbmonitor.capture.accuracy import SMALL_OUTPUT
from nbmonitor.capture.observations import GradientsClipped, LossCall, Reading, RoutineStep, Site, Update
from nbmonitor.capture.seams.budget import ScoringBudget
from nbmonitor.capture.seams.feed import Cursor, Feed
from nbmonitor.capture.seams.reach import Reach
from nbmonitor.capture.seams.rhythm import Rhythm
from nbmonitor.capture.seams.tap import CALLER_DEPTH, Args, Kwargs, Tap, is_building_graph
from nbmonitor.capture.seams.tokens import TokenTable
from nbmonitor.capture.tray import Form, Tray

_MEAN = 1  # as torch's loss functions take their reduction
_STEPS_TO_SETTLE = 8
# A loop that has been in its routine, and left it for the end of an epoch or the like, is back after one
# step. Routine steps pay for each such return, so that an irregular loop does not keep going in and out.
_PRICE_OF_RETURN = 2
_MOST_CREDIT = 16
# The loss's node is the latest that autograd has made. Asking the result for it would cost far more.
_next_node_number: Any = getattr(torch._C._autograd, "_get_sequence_nr", None)


class _Pattern(NamedTuple):
    call: LossCall
    update: Update
    cursor: Cursor | None
    depth: int  # of the user's innermost frame, as seen from `takes_loss`
    callers: Site  # from there outwards; empty where the loader's pass tells the place


class Routine:
    """Its `takes_...` methods are shortcuts in the sense of `Tap.guard`."""

    def __init__(
        self, tap: Tap, feed: Feed, tokens: TokenTable, reach: Reach, rhythm: Rhythm, budget: ScoringBudget
    ) -> None:
        self._tap = tap
        self._backlog = tap.backlog
        self._feed = feed
        self._tokens = tokens
        self._reach = reach
        self._rhythm = rhythm
        self._budget = budget
        self.pattern: _Pattern | None = None
        self._optimizer: Callable[[], Any] = lambda: None
        self._credit = 0
        self._tray: Tray | None = None
        self._may_change_tray = False
        self._slot = 0
        self._step: RoutineStep | None = None  # under way
        self._result: Callable[[], Tensor | None] = lambda: None
        self._node_number = 0

    def consider(self, optimizer: object, update: Update) -> None:
        """After a step with one backward, which the seams have handled."""
        call, streak = self._reach.latest, self._reach.streak
        may_return = streak > 0 and self._credit >= _PRICE_OF_RETURN and optimizer is self._optimizer()
        if call is None or not (streak >= _STEPS_TO_SETTLE or may_return) or not _is_plain(call, update):
            return
        cursor = self._feed.cursor(has_graph=True)
        if cursor is not None and (cursor.unused is not None or cursor.of.exhausted):
            return
        skipped = next((n for n, (code, _) in enumerate(call.site) if not _is_torch(code.co_filename)), 0)
        self.pattern = _Pattern(call, update, cursor, CALLER_DEPTH + skipped, call.site[skipped:])
        self._optimizer = weakref.ref(optimizer)
        self._credit = min(self._credit, _MOST_CREDIT) - _PRICE_OF_RETURN if may_return else 0
        self._may_change_tray = streak >= _STEPS_TO_SETTLE
        self._tap.leave_routine = self.leave

    def leave(self) -> None:
        step, pattern = self._step, self.pattern
        self._step = self.pattern = self._tap.leave_routine = None
        self._reach.streak = 0
        if step is not None and pattern is not None:
            self._hand_back(step, pattern.cursor)

    def forget(self) -> None:
        self.leave()
        self._tray, self._credit = None, 0

    def takes_batch(self, cursor: Cursor) -> bool:
        return self._step is None and self.pattern is not None and cursor is self.pattern.cursor

    def takes_loss(self, kind: str, args: Args, result: Tensor, _: None) -> bool:
        if self.pattern is None or self._step is not None or len(args) < 5:
            return False
        like, update, cursor, depth, callers = self.pattern
        logits, targets, weights, reduction, ignore_index = args[:5]
        if not (
            kind is like.kind
            and weights is None
            and reduction == _MEAN
            and type(logits) is type(targets) is Tensor
            and result.requires_grad
            and targets.dim() == 1
            and not (cursor and cursor.ended)
            and (not callers or _is_at(depth, callers))
            and not is_building_graph()
        ):
            return False
        tray, form = self._tray, (logits.shape, result.dtype, logits.device, ignore_index)
        if (tray is None or form != tray.form) and (tray := self._new_tray(Form(*form), like)) is None:
            return False
        if self._slot == tray.size:
            self._backlog.ship_if_due(perf_counter(), at_once=True)
            self._slot = 0
        kept_loss, kept_logits, kept_targets = tray.slots[self._slot]
        if tray.holds_logits:
            kept_logits.copy_(logits.data)
        elif self._budget.allows:
            return False
        kept_loss.copy_(result.data)
        kept_targets.copy_(targets)
        batch, span = (cursor.batch_in_use(), None) if cursor else (None, self._tokens.span_of(targets))
        self._result, self._node_number = weakref.ref(result), _next_node_number() - 1
        self._step = RoutineStep(tray, self._slot, like, update, form[0][0], batch, span, perf_counter())
        return True

    def takes_backward(self, args: Args, kwargs: Kwargs) -> bool:
        if self._step is None or self._rhythm.pending or len(args) < 2:
            return False
        root: Tensor = args[0]
        if self._result() is not root or root._version or args[1] is not None or kwargs.get("inputs"):
            return False
        self._rhythm.pending = 1
        return True

    def takes_norm(self, norm: Reading) -> bool:
        if self._step is None or self._step.norm is not None or not self._rhythm.pending:
            return False
        self._step.norm = norm
        return True

    def takes_update(self, optimizer: Any) -> bool:
        step, pattern, now = self._step, self.pattern, perf_counter()
        if step is None or pattern is None or not self._rhythm.pending or optimizer is not self._optimizer():
            return False
        rates = [rate for group in optimizer.param_groups if type(rate := group.get("lr")) is float]
        if not len(rates) == len(optimizer.param_groups) == len(step.like.rates):
            return False
        # An optimizer's step alone may be captured in a CUDA graph.
        if not step.source.is_cpu and is_building_graph():
            return False
        if cursor := pattern.cursor:
            step.wait, cursor.wait = cursor.wait, 0.0
        if not step.source.holds_logits:
            self._budget.step_ended(now)
        step.time, step.rates = now, rates
        self._step, self._rhythm.pending, self._may_change_tray = None, 0, False
        self._slot += 1
        self._credit += 1
        self._backlog.add_update(step)
        self._backlog.ship_if_due(now)
        if stopping.reasons:
            stopping.stop_if_asked()
        return True

    def _new_tray(self, form: Form, like: LossCall) -> Tray | None:
        """Only as a routine begins. Later on, another form is a short last batch or the like."""
        if not self._may_change_tray or form.shape != (like.rows, like.classes) or form.device.type == "meta":
            return None
        self._tray, self._slot = Tray(form), 0
        return self._tray

    def _hand_back(self, step: RoutineStep, cursor: Cursor | None) -> None:
        loss, score = map(self._backlog.read_later, step.source.copy_of(step.slot))
        call = step.loss_call(loss, score, is_scored=step.source.holds_logits)
        self._backlog.add(call)
        if not self._rhythm.pending:
            self._reach.adopt(call, self._result, self._node_number)
            return
        if cursor is not None:
            _, step.wait = self._feed.claim(cursor)
        self._backlog.add(step.backward(call))
        if step.norm is not None:
            self._backlog.add(GradientsClipped(step.norm))


def _is_plain(call: LossCall, update: Update) -> bool:
    is_mean = call.reduction == "mean" and call.mean_over is None
    is_classifier = call.classes is not None and call.rows <= SMALL_OUTPUT
    return is_mean and is_classifier and not (update.scale or update.closure_backwards) and _next_node_number


def _is_at(depth: int, callers: Site) -> bool:
    try:
        frame: Any = sys._getframe(depth + 1)
    except ValueError:
        return False
    for code, offset in callers:
        if frame is None or frame.f_lasti != offset or frame.f_code is not code:
            return False
        frame = frame.f_back
    return True


def _is_torch(file: str) -> bool:
    return file.startswith(torch.__path__[0])
