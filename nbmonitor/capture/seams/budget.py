"""Decides on which training steps a large output is scored. Rows are never left out, only whole steps."""

import math
from collections import deque

from torch import Tensor

_LONG_STEP_SECONDS = 0.015
_TOLERATED_SHARE = 0.01
_SHARE_WHEN_SKIPPING = 0.001
# Time on a device cannot be measured without a sync, so it is estimated, on the slow side.
_DEVICE_SCORES_PER_SECOND = 2e10


class ScoringBudget:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._steps_to_skip = 0
        self._spent = 0.0
        self._last_step_ended: float | None = None
        # The least of a few, so that one hiccup does not leave steps unscored.
        self._costs: deque[float] = deque(maxlen=3)
        self._step_times: deque[float] = deque(maxlen=3)
        self._steps_since_scoring = 0

    @property
    def allows(self) -> bool:
        return self._steps_to_skip == 0

    def spend(self, logits: Tensor, host_seconds: float) -> None:
        self._spent += host_seconds if logits.is_cpu else logits.numel() / _DEVICE_SCORES_PER_SECOND

    def step_ended(self, now: float) -> None:
        if not (self._spent or self._steps_to_skip):
            return
        if self._last_step_ended is not None:
            self._step_times.append(now - self._last_step_ended)
        self._last_step_ended = now
        if self._spent:
            self._costs.append(self._spent)
            self._spent, self._steps_since_scoring = 0.0, 0
        else:
            self._steps_since_scoring += 1
        self._steps_to_skip = max(0, self._interval() - 1 - self._steps_since_scoring)

    def _interval(self) -> int:
        step, cost = min(self._step_times, default=0.0), min(self._costs)
        if step < _LONG_STEP_SECONDS or cost <= _TOLERATED_SHARE * step:
            return 1
        return math.ceil(cost / (_SHARE_WHEN_SKIPPING * step))
