"""Room on the device for the losses, outputs and targets of a routine's steps."""

from typing import NamedTuple

import torch
from torch import Tensor

from nbmonitor.capture.accuracy import SMALL_OUTPUT, Unscored, Values, count_hits_of_many, quickest_view

_MOST_SLOTS = 256
_MOST_VALUES = 1 << 18


class Form(NamedTuple):
    """What the steps on one tray have in common."""

    shape: torch.Size  # of the logits
    dtype: torch.dtype
    device: torch.device
    ignore_index: int


class Tray:
    """Copying into it spares each step three allocations, and each block the stacking."""

    def __init__(self, form: Form) -> None:
        rows, classes = form.shape
        self.form = form
        self.is_cpu = form.device.type == "cpu"
        self.holds_logits = rows * classes <= SMALL_OUTPUT
        self.size = min(_MOST_SLOTS, _MOST_VALUES // (rows * classes if self.holds_logits else rows))
        kept_classes = classes if self.holds_logits else 0
        losses = torch.zeros(self.size, dtype=form.dtype, device=form.device)
        logits = losses.new_zeros((self.size, rows, kept_classes))
        targets = losses.new_zeros((self.size, rows), dtype=torch.int64)
        self.slots = list(zip(losses, logits, targets, strict=True))
        self._losses, self._logits, self._targets = map(quickest_view, (losses, logits, targets))

    def columns(self, slots: list[int]) -> tuple[Values, Values]:
        """For those slots: the losses, and either their hits or only their numbers of targets."""
        is_in_a_row = slots[-1] - slots[0] == len(slots) - 1  # unless an interrupt has left a gap
        chosen = slice(slots[0], slots[-1] + 1) if is_in_a_row else slots
        losses, targets = self._losses[chosen], self._targets[chosen]
        if self.holds_logits:
            return losses, count_hits_of_many(self._logits[chosen], targets, self.form.ignore_index)
        return losses, (targets != self.form.ignore_index).sum(1)

    def copy_of(self, slot: int) -> tuple[Tensor, Tensor | Unscored]:
        """Sources for the readings of one step, as `columns` would give them."""
        loss, logits, targets = self.slots[slot]
        if self.holds_logits:
            return loss.clone(), (logits.clone(), targets.clone(), self.form.ignore_index)
        return loss.clone(), (targets != self.form.ignore_index).sum()
