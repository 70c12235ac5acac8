"""What tells runs apart: their results, the settings that differ, and the changes to their cells."""

import bisect
import difflib
import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, Literal, TypedDict

from nbmonitor.store.digest import Digest
from nbmonitor.store.names import direction, is_evaluation
from nbmonitor.views.summary import best_value, elapsed, result_names, run_settings
from nbmonitor.views.wording import metric_value, setting_value

_MAX_SERIES = 6
_LEADING_SETTINGS = 4
_CONTEXT_LINES = 2
_MARKS: dict[str, Literal["same", "removed", "added"]] = {" ": "same", "-": "removed", "+": "added"}


class Cell(TypedDict):
    text: str
    number: float | None  # to sort by


class Column(TypedDict):
    group: str
    label: str
    direction: int  # as `names.direction`
    cells: list[Cell]  # one for each run


class Comparison(TypedDict):
    columns: list[Column]
    # For each run, the change from the first run's cell, as a kind and a text a line. None with no source.
    diffs: list[list[list[str]] | None]


def comparison(digests: Sequence[Digest], budget: int) -> Comparison:
    """The diffs get `budget` bytes, and so do the settings after the results."""
    results, settings, sources, lengths = zip(*map(_read, digests), strict=True)
    names = sorted(
        dict.fromkeys(name for run in results for name in run), key=lambda name: not is_evaluation(name)
    )
    columns = [
        Column(
            group=name,
            label=label,
            direction=direction(name),
            cells=[_result(run, name, label) for run in results],
        )
        for name in names[:_MAX_SERIES]
        for label in (("best", "final") if direction(name) else ("final",))
    ]
    differing = [
        Column(group="settings", label=key, direction=0, cells=[_setting(run, key) for run in settings])
        for key in dict.fromkeys(key for run in settings for key in run)
        if len({repr(run.get(key)) for run in settings}) > 1
    ]
    # A setting that only some runs have, such as one optimizer's, says less and comes after the results.
    leading = [column for column in differing if len({cell["text"] for cell in column["cells"]} - {""}) > 1]
    leading = (leading or differing)[:_LEADING_SETTINGS]
    trailing: list[Column] = [
        {**column, "group": "more settings"} for column in differing if column not in leading
    ]
    sizes = list(accumulate(len(ascii(column)) for column in trailing))
    length = [
        Column(group="length", label=label, direction=0, cells=[run[label] for run in lengths])
        for label in lengths[0]
    ]
    share = budget // max(1, len(digests) - 1)
    diffs = [_diff(sources[0], source, share) if sources[0] and source else None for source in sources]
    return Comparison(
        columns=[*leading, *columns, *length, *trailing[: bisect.bisect(sizes, budget)]], diffs=diffs
    )


def _read(digest: Digest) -> tuple[dict[str, dict[str, float | None]], dict[str, Any], str, dict[str, Cell]]:
    with digest.lock:
        outline = digest.outline
        results = {
            name: {"best": best_value(digest, name), "final": digest.latest(name)}
            for name in result_names(outline)[: 4 * _MAX_SERIES]
        }
        steps = 0 if outline.last_step is None else outline.last_step + 1
        length = {
            "steps": Cell(text=f"{steps:,}", number=steps),
            "time": Cell(text=elapsed(outline), number=outline.elapsed),
        }
        return results, run_settings(outline), str(outline.info.get("source") or ""), length


def _result(results: dict[str, dict[str, float | None]], name: str, label: str) -> Cell:
    value = results.get(name, {}).get(label)
    return Cell(text="" if value is None else metric_value(name, value), number=_sortable(value))


def _setting(settings: dict[str, Any], key: str) -> Cell:
    return Cell(
        text=setting_value(settings[key]) if key in settings else "", number=_sortable(settings.get(key))
    )


def _sortable(value: object) -> float | None:
    return value if isinstance(value, int | float) and abs(value) < math.inf else None


@lru_cache(maxsize=32)
def _diff(old: str, new: str, budget: int) -> list[list[str]]:
    lines: list[list[str]] = []
    changed = list(difflib.unified_diff(old.splitlines(), new.splitlines(), n=_CONTEXT_LINES, lineterm=""))
    for line in changed[3:]:  # after the two titles and the first hunk's
        if (budget := budget - len(ascii(line)) - 16) < 0:
            return [*lines, ["gap", "The rest is too long to show."]]
        lines.append([_MARKS[line[0]], line[1:]] if line[0] in _MARKS else ["gap", "…"])
    return lines
