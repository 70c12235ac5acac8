"""Several runs side by side, as a notebook output and as text."""

from collections.abc import Sequence

from nbmonitor.store.digest import Digest
from nbmonitor.views.charts import RUN_PALETTE
from nbmonitor.views.comparison import Comparison, comparison
from nbmonitor.views.frame import RUN_TYPE, for_saving, frame
from nbmonitor.views.markup import render
from nbmonitor.views.picture import overlaid_pictures
from nbmonitor.views.snapshot import Json
from nbmonitor.views.wording import one_line, printable

_BUDGET_BYTES = 4000
_SIGNS = {"same": "  ", "removed": "- ", "added": "+ ", "gap": ""}


def compared_bundle(output_id: str, run_ids: Sequence[str], digests: Sequence[Digest], live: bool) -> Json:
    made = comparison(digests, _BUDGET_BYTES)
    return {
        RUN_TYPE: for_saving(frame(output_id, run_ids, digests, live, overlay=True)),
        "text/html": render(
            "comparison.html",
            pictures=overlaid_pictures(digests),
            colours=RUN_PALETTE,
            grid=_grid(digests, made),
            diffs=_diffs(digests, made),
        ),
        "text/plain": compared_text(digests),
    }


def compared_text(digests: Sequence[Digest]) -> str:
    """A column for each run, since a terminal is narrow."""
    made = comparison(digests, _BUDGET_BYTES)
    runs = [list(map(one_line, row)) for row in _grid(digests, made)]
    padded = [[cell.ljust(max(map(len, run))) for cell in run] for run in runs]
    table = "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))
    return "\n\n".join([table, *(printable(f"{title}\n{lines}") for title, lines in _diffs(digests, made))])


def _grid(digests: Sequence[Digest], made: Comparison) -> list[list[str]]:
    """The titles, and a row for each run."""
    titles = [
        f"{column['label']} {column['group']}"
        if column["group"] not in ("settings", "length", "more settings")
        else column["label"]
        for column in made["columns"]
    ]
    rows = [
        [label, digest.outline.status, *(column["cells"][index]["text"] for column in made["columns"])]
        for index, (digest, label) in enumerate(zip(digests, _labels(digests), strict=True))
    ]
    return [["run", "status", *titles], *rows]


def _diffs(digests: Sequence[Digest], made: Comparison) -> list[tuple[str, str]]:
    labels = _labels(digests)
    return [
        (f"The cell, from {labels[0]} to {label}:", "\n".join(_SIGNS[kind] + line for kind, line in diff))
        for label, diff in zip(labels, made["diffs"], strict=True)
        if diff
    ]


def _labels(digests: Sequence[Digest]) -> list[str]:
    """Runs of one notebook often share a name. The end of the id tells them apart."""
    names = [digest.outline.name for digest in digests]
    return [
        name if names.count(name) == 1 else f"{name} {digest.outline.id[-6:]}"
        for name, digest in zip(names, digests, strict=True)
    ]
