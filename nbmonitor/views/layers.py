"""The statistics of a watched model, as one grid each: a row a layer, a column a span of steps."""

from typing import Any

import numpy as np

from nbmonitor.store.buckets import Buckets
from nbmonitor.store.digest import Digest
from nbmonitor.store.packing import pack_floats
from nbmonitor.store.records import Floats, Integers
from nbmonitor.views.charts import LAYER_STATISTICS, split_layer_name

_MAX_ROWS = 36
# Norms are never negative, and NaN is taken: it means that the layer's value was not finite.
_NOT_MEASURED = -1.0


def layer_grids(digest: Digest, max_columns: int) -> list[dict[str, Any]]:
    """Layers are in the order of their first points, which is the model's."""
    series: dict[str, dict[str, str]] = {statistic: {} for statistic in LAYER_STATISTICS}
    for name in digest.outline.origins:
        if (parts := split_layer_name(name)) and digest.latest(name) is not None:
            layer, statistic = parts
            series[statistic][layer] = name
    return [
        {"title": LAYER_STATISTICS[statistic]} | _layer_grid(digest, by_layer, max_columns)
        for statistic, by_layer in series.items()
        if by_layer
    ]


def _layer_grid(digest: Digest, by_layer: dict[str, str], max_columns: int) -> dict[str, Any]:
    layers, names = list(by_layer), list(by_layer.values())
    latest = np.array([digest.latest(name) for name in names], np.float64)
    positive = latest[(latest > 0) & np.isfinite(latest)]
    median = float(np.median(positive)) if len(positive) else 1.0
    rows = _most_unusual(latest, median)
    shown = [digest.buckets(names[row]) for row in rows]
    steps = np.unique(np.concatenate([buckets.first for buckets in shown]))
    columns = min(max_columns, len(steps))
    starts = steps[np.arange(columns) * len(steps) // columns]
    return {
        "description": digest.outline.description(names[0]).text,
        "layerCount": len(layers),
        "names": [layers[row] for row in rows],
        "median": median,
        "starts": starts.tolist(),
        "lastStep": max(int(buckets.last[-1]) for buckets in shown),
        "cells": _packed(np.concatenate([_row(buckets, starts) for buckets in shown])),
        "latest": _packed(latest[rows]),
    }


def _most_unusual(values: Floats, median: float) -> list[int]:
    """Of each group of neighbouring layers, the one farthest from the median. A mean would hide it."""
    with np.errstate(all="ignore"):
        distances = np.abs(np.log(values / median))
    groups = np.array_split(np.arange(len(values)), min(len(values), _MAX_ROWS))
    return [int(group[distances[group].argmax()]) for group in groups]  # `argmax` takes NaN first


def _row(buckets: Buckets, starts: Integers) -> Floats:
    cells = np.searchsorted(starts, buckets.first, side="right") - 1
    total, finite, nonfinite = (
        np.bincount(cells, column, len(starts))
        for column in (buckets.total, buckets.finite, buckets.nonfinite)
    )
    return np.where(nonfinite > 0, np.nan, np.where(finite > 0, total / np.maximum(finite, 1), _NOT_MEASURED))


def _packed(values: Floats) -> dict[str, Any]:
    with np.errstate(all="ignore"):
        return pack_floats(values.astype(np.float32).astype(np.float64))
