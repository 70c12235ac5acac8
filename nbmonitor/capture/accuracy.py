"""Counts top-1 and top-5 hits as `argmax` and `topk` would, ties and NaN included."""

import contextlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Up to this size it is cheaper to copy an output, and score many of them in one go.
SMALL_OUTPUT = 16384
_FEW_CLASSES = 255  # counted in bytes
_WIDE_OUTPUT_CLASSES = 4096
_BLOCK = 128

Values = Tensor | NDArray[Any]
Unscored = tuple[Tensor, Tensor, int]  # logits, targets and the target that is ignored


def hits_source(logits: Tensor, targets: Tensor, ignore_index: int) -> Tensor | Unscored:
    """The source for a reading of hits. `logits` are detached, with their classes last."""
    if logits.numel() > SMALL_OUTPUT:
        return count_hits(logits[None], targets[None], ignore_index)[0]
    return logits.clone(), targets.clone(), ignore_index


def count_hits(logits: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    """For each of a stack of outputs: the targets that count, top-1 hits, top-5 hits and broken rows."""
    targets = targets.long().unsqueeze(-1)
    columns = _shortlist(logits) if logits.shape[-1] >= _WIDE_OUTPUT_CLASSES else None
    if columns is not None:
        logits = logits.gather(-1, columns)
    best = logits.argmax(-1, keepdim=True)
    best_five = logits.topk(5, sorted=False).indices if logits.shape[-1] > 5 else best
    broken = ~logits.gather(-1, best).isfinite()  # a NaN counts as the largest value
    if columns is not None:
        best, best_five = columns.gather(-1, best), columns.gather(-1, best_five)
    counted = targets != ignore_index
    marks = (counted, (best == targets) & counted, (best_five == targets) & counted, broken)
    return _totals(marks)


def count_hits_of_many(logits: Values, targets: Values, ignore_index: int) -> Values:
    """As `count_hits`, and several times faster for few classes on the CPU."""
    if logits.shape[-1] <= _FEW_CLASSES:
        scores, labels = quickest_view(logits), quickest_view(targets)
        if isinstance(scores, np.ndarray) and isinstance(labels, np.ndarray):
            hits = _hits_by_rank(scores, labels, ignore_index)
            if hits is not None:
                return hits
    device = logits.device if isinstance(logits, Tensor) else "cpu"
    return count_hits(
        torch.as_tensor(logits, device=device), torch.as_tensor(targets, device=device), ignore_index
    )


def quickest_view(values: Values) -> Values:
    """Where numpy can see a tensor, its small operations take a fraction of the time of torch's."""
    if isinstance(values, Tensor) and values.is_cpu and values.dtype not in (torch.float16, torch.bfloat16):
        with contextlib.suppress(RuntimeError):  # a torch that was built for another numpy
            return values.numpy()
    return values


def _hits_by_rank(logits: NDArray[Any], targets: NDArray[Any], ignore_index: int) -> NDArray[Any] | None:
    """Count the classes that beat each target. That says nothing of ties and NaN, for which it gives None."""
    classes = logits.shape[-1]
    by_class = logits.reshape(-1, classes).T.copy()  # numpy is slow along a short last axis
    labels = targets.ravel().astype(np.int64, copy=False)
    own = by_class.take(labels * len(labels) + np.arange(len(labels)), mode="clip")
    above = np.add.reduce((by_class > own).view(np.uint8), dtype=np.uint8)
    below = np.add.reduce((by_class < own).view(np.uint8), dtype=np.uint8)
    marks = np.zeros((4, len(labels)), bool)
    marks[:3] = labels != ignore_index
    if np.count_nonzero((above + below != classes - 1) & marks[0]) or not by_class.max() < np.inf:
        return None
    marks[1] &= above < 1
    marks[2] &= above < (5 if classes > 5 else 1)
    return np.add.reduce(marks.reshape(4, len(logits), -1), axis=2).T  # type: ignore[no-any-return]


def _totals(marks: tuple[Tensor, ...]) -> Tensor:
    return torch.stack([mark.reshape(len(mark), -1).sum(1) for mark in marks], dim=1)


def _shortlist(logits: Tensor) -> Tensor:
    """Columns that hold each row's best five: its five best blocks, and what is left after the last block.

    A block's maximum is vectorised, which makes this several times faster than `topk` over a vocabulary.
    """
    classes = logits.shape[-1]
    blocks = logits.unfold(-1, _BLOCK, _BLOCK).amax(-1).topk(5).indices.sort().values
    within = torch.arange(_BLOCK, device=logits.device)
    rest = torch.arange(classes - classes % _BLOCK, classes, device=logits.device)
    chosen = (blocks.unsqueeze(-1) * _BLOCK + within).flatten(-2)
    return torch.cat([chosen, rest.expand(*chosen.shape[:-1], -1)], dim=-1)
