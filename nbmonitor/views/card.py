"""A card as text, and as a notebook output."""

from typing import Any

from nbmonitor.store.cards import Diagnosis
from nbmonitor.views.bug_report import card_markdown
from nbmonitor.views.markup import render
from nbmonitor.views.wording import printable

CARD_TYPE = "application/vnd.nbmonitor.card+json"

_MARGIN = 8


def card_text(diagnosis: Diagnosis) -> str:
    """Values and code of several lines are not indented, so they can be searched for and pasted."""
    lines = [f"{diagnosis.severity}: {diagnosis.id}", diagnosis.title]
    if diagnosis.location:
        lines.append(diagnosis.location)
    lines += _section("Seen:", [_labelled(item.label, item.value) for item in diagnosis.evidence])
    lines += _section("Cause:", [diagnosis.cause] if diagnosis.cause else [])
    lines += _section("Fix:", [_with_code(fix.text, fix.code) for fix in diagnosis.fixes])
    return printable("\n".join(lines))


def card_bundle(diagnosis: Diagnosis) -> dict[str, Any]:
    return {
        CARD_TYPE: diagnosis.to_dict(),
        "text/html": render("card.html", card=diagnosis, markdown=card_markdown(diagnosis)),
        "text/plain": card_text(diagnosis),
    }


def _section(heading: str, entries: list[str]) -> list[str]:
    return [f"{'' if index else heading:<{_MARGIN}}{entry}" for index, entry in enumerate(entries)]


def _labelled(label: str, value: str) -> str:
    return f"{label}:\n{value}" if "\n" in value else f"{label}: {value}"


def _with_code(text: str, code: str | None) -> str:
    if not code:
        return text
    return f"{text}\n{code}" if "\n" in code else f"{text}\n{'':<{_MARGIN + 4}}{code}"
