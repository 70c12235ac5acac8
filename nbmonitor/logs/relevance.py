"""Cheap tests that spare most new lines the parser, which costs a hundred times as much as a known line."""

import re

from nbmonitor.logs import vocabulary as known

_WORDS = re.compile(r"[a-z]+")
_METRIC_PART = re.compile(r"loss|cost|acc(?![a-t])|entropy|overflow|rate|%\) \0")
_METRICS = known.QUALITIES | {"top", "prec", "lr", "lrs", "xent", "nll", "objective", "objv", "ls", "correct"}
_PLACES = (
    (known.EPOCHS | known.STEPS | known.BATCHES | known.SPLITS.keys())
    | {"resume", "resumed", "resuming", "restart", "restarted", "restarting", "requeued", "checkpoint"}
) - {"it", "e", "b"}
_FOREIGN = re.compile("|".join(known.TRANSLATIONS))
_LEVELS = ("info", "warning", "debug")
# These change from line to line, and mean nothing: padding, the fill of a bar, and a sample's file.
# A digit in the fill has to stay, since it moves the numbers behind it.
_PADDING = re.compile(r"(?<=%\|)[^|\0]{1,300}(?=[|\0])|(?<=\[[=>.]{5})[=>.]{1,300}(?=\])|(?<=  ) +| +(?=\0)")
_SUFFIX = r"\.(?:jpe?g|png|wav|flac|mp[34]|tar|np[yz]|nii|tiff?|pth?|json|txt|parquet|bin|h5)\b"
_HAS_FILE = re.compile(_SUFFIX)
_FILE = re.compile(rf"(?<![\w/\\-])[\w/\\-]{{1,200}}(?={_SUFFIX})")


def without_files(words: str) -> str:
    """`words` are those of a line, with "\\0" for each number."""
    return _FILE.sub("_", words) if _HAS_FILE.search(words) else words


def without_padding(words: str) -> str:
    return _PADDING.sub("", words)


def is_worth_parsing(words: str, *, is_under_header: bool) -> bool:
    text = words.lower()
    found = _WORDS.findall(text)
    if _METRIC_PART.search(text) or not _METRICS.isdisjoint(found):
        return True
    if not text.isascii() and _FOREIGN.search(text):
        return True
    preamble = next((found.index(level) + 1 for level in _LEVELS if level in found), 0)
    if len(found) - preamble > known.LONGEST_HEADING + 2 * max(text.count("\0") - 2, 0):
        return False
    return is_under_header or "[\0:\0" in text or not _PLACES.isdisjoint(found)
