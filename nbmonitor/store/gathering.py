"""Joins small blocks of points. A training writes many, and each costs as much to handle as a large one."""

from collections.abc import Iterable, Iterator

import numpy as np

from nbmonitor.store.records import Heartbeat, Points, Progress, Record

_GATHERED_STEPS = 8192


def gathered(records: Iterable[Record]) -> Iterator[Record]:
    """The points of each series stay in order, and so do all records that could change their meaning."""
    waiting: dict[object, list[Points]] = {}
    names: set[str] = set()
    count = 0
    for record in records:
        if isinstance(record, Progress | Heartbeat):
            yield record
            continue
        kind = (record.origin, record.weights is None, *record.values) if isinstance(record, Points) else None
        would_reorder = (
            isinstance(record, Points) and kind not in waiting and not names.isdisjoint(record.values)
        )
        if kind is None or would_reorder or count > _GATHERED_STEPS:
            yield from map(_joined, waiting.values())
            waiting, names, count = {}, set(), 0
        if isinstance(record, Points):
            waiting.setdefault(kind, []).append(record)
            names.update(record.values)
            count += len(record.steps)
        else:
            yield record
    yield from map(_joined, waiting.values())


def _joined(blocks: list[Points]) -> Points:
    first = blocks[0]
    if len(blocks) == 1:
        return first
    weights = [block.weights for block in blocks if block.weights is not None]
    return Points(
        first.origin,
        np.concatenate([block.steps for block in blocks]),
        np.concatenate([block.times for block in blocks]),
        {name: np.concatenate([block.values[name] for block in blocks]) for name in first.values},
        np.concatenate(weights) if weights else None,
    )
