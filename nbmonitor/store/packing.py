"""Columns of numbers as JSON: small, exact, and readable without parsing each number."""

import binascii
import math
import operator
from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbmonitor.store.records import Floats, Integers

Packed = dict[str, Any]

_INTEGER_TYPES = ("i1", "i2", "i4", "i8")


def pack_integers(column: Integers) -> Packed:
    """Store the first value and the gaps, which for steps are nearly always one constant."""
    first = int(column[0])
    gaps = (column[1:] - column[:-1]).astype("<i8", copy=False)
    if _is_constant(exact := gaps.tobytes()):
        return {"first": first, "gap": int(gaps[0]) if exact else 0}
    for kind in _INTEGER_TYPES[:-1]:
        if (narrow := gaps.astype(f"<{kind}")).astype("<i8").tobytes() == exact:
            return {"first": first, kind: _to_text(narrow.tobytes())}
    return {"first": first, "i8": _to_text(exact)}


def unpack_integers(packed: Packed, count: int, most: float) -> Integers:
    """None may lie further from 0 than `most`."""
    first = operator.index(packed["first"])
    if "gap" in packed:
        gap = operator.index(packed["gap"])
        column = first + gap * np.arange(count, dtype=np.int64)
        extremes = first, first + gap * (count - 1)
    else:
        gaps = _from_text(packed, _INTEGER_TYPES, count - 1)
        column = first + np.concatenate(([0], np.cumsum(gaps, dtype=np.int64)))
        extremes = column.min(), column.max()
    if min(extremes) < -most or max(extremes) > most:
        raise ValueError("the column is out of range")
    return column


def pack_floats(column: Floats) -> Packed:
    """Use one number for a constant, and 32 bits where that loses nothing."""
    first, exact = float(column[0]), column.astype("<f8", copy=False).tobytes()
    if _is_constant(exact) and math.isfinite(first):
        return {"all": first}
    if array("f", [first])[0] == first or math.isnan(first):
        with np.errstate(all="ignore"):
            if (narrow := column.astype("<f4")).astype("<f8").tobytes() == exact:
                return {"f4": _to_text(narrow.tobytes())}
    return {"f8": _to_text(exact)}


def unpack_floats(packed: Packed, count: int) -> Floats:
    if "all" in packed:
        return np.full(count, packed["all"] * 1.0)
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return _from_text(packed, ("f4", "f8"), count).astype(np.float64)


def _is_constant(numbers: bytes) -> bool:
    """Comparing bytes is exact, and for a short column far cheaper than numpy."""
    return numbers[8:] == numbers[:-8]


def _to_text(numbers: bytes) -> str:
    return binascii.b2a_base64(numbers, newline=False).decode("ascii")


def _from_text(packed: Packed, kinds: tuple[str, ...], count: int) -> NDArray[Any]:
    for kind in kinds:
        if kind in packed:
            column = np.frombuffer(binascii.a2b_base64(packed[kind]), f"<{kind}")
            if len(column) == count:
                return column
    raise ValueError(f"the column does not hold {count} numbers")
