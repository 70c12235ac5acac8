"""Decides which of a line's values go under which name and split."""

from collections.abc import Sequence
from dataclasses import replace

from nbmonitor.logs import vocabulary as known
from nbmonitor.logs.labels import CORE, Label, words_of
from nbmonitor.logs.phrases import Phrase
from nbmonitor.logs.shapes import Field
from nbmonitor.logs.templates import is_whole
from nbmonitor.logs.vocabulary import Split

ACCURACIES = ("top1", "top5")


def field_of(phrase: Phrase, label: Label, split: Split | None, numbers: Sequence[str]) -> list[Field]:
    """None for a count that merely follows a word, and two for `train/val loss: 0.5/0.6`."""
    is_assigned = any(mark in phrase.connector for mark in ":=")
    if is_whole(numbers[phrase.value]) and not (label.metric or is_assigned):
        return []
    if label.own_name in ("error", "err") and (phrase.is_percent or phrase.aside_is_percent):
        label = replace(label, metric="top1", is_error=True)
    field = Field(label, phrase.value, label.split or split, is_percent=phrase.is_percent)
    splits = [known.SPLITS[word] for word in words_of(label.printed) if word in known.SPLITS]
    if phrase.total is not None and len(set(splits)) == 2:
        return [replace(field, split=splits[0]), replace(field, split=splits[-1], value=phrase.total)]
    if label.metric in ACCURACIES and not phrase.is_percent:
        if phrase.aside is not None and phrase.aside_is_percent:
            return [replace(field, value=phrase.aside, is_percent=True)]
        if phrase.total is not None and is_whole(numbers[phrase.total]):
            return [replace(field, out_of=phrase.total, is_percent=True)]
    return [replace(field, mean=phrase.aside)]


def settled(fields: list[Field], is_placed: bool) -> tuple[Field, ...]:
    """At most one field for each series. `is_placed`: the line has an epoch or a step."""
    fields = [_with_split(field, fields) for field in fields]
    chosen: dict[tuple[Split | None, str], Field] = {}
    for field in sorted(fields, key=_distance_from_plain):
        label = field.label
        if label.metric and (field.split, label.metric) in chosen:
            label = replace(label, metric=None)
        if label.resembles and not (_is_alone(field, fields) and (is_placed or field.split)):
            label = replace(label, resembles=None)
        chosen.setdefault((field.split, label.metric or label.own_name), replace(field, label=label))
    return tuple(sorted(chosen.values(), key=lambda field: field.value))


def _with_split(field: Field, fields: list[Field]) -> Field:
    """Undo the spread of a split to the values behind it, where the line shows that it does not apply."""
    label = field.label
    if label.split or label.metric not in (None, *CORE):
        return field
    named = [other for other in fields if other.label.split == field.split and other.label.split]
    twins = {other.label.own_name for other in named} & {
        other.label.own_name for other in fields if not other.label.split
    }
    is_prefix = any("_" in other.label.printed for other in named) and (fields[0].split is None or twins)
    if field.split != "train" and (label.own_name in twins or is_prefix):
        return replace(field, split="train")
    if field.split is None and any(other.split in ("val", "test") for other in fields):
        measured = [other.split for other in fields if other.label.is_quality]
        return replace(field, split=measured[0] if set(measured) in ({"val"}, {"test"}) else "train")
    return field


def _distance_from_plain(field: Field) -> tuple[bool, bool, int]:
    return field.label.is_error, field.label.is_average, field.label.own_name.count("_")


def _is_alone(field: Field, fields: list[Field]) -> bool:
    """One part of a loss among several is not the loss."""
    wanted = field.label.resembles
    return not any(
        other is not field
        and other.split == field.split
        and wanted in (other.label.metric, other.label.resembles)
        for other in fields
    )
