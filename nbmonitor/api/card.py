"""The public card."""

from dataclasses import dataclass
from typing import Any

from nbmonitor.store.cards import Diagnosis


@dataclass(frozen=True, kw_only=True, repr=False)
class Card(Diagnosis):
    """What happened, the evidence and the fix. `str(card)` holds all of its text."""

    def __dir__(self) -> list[str]:
        """The other fields are public as the keys of `to_dict()`."""
        return ["id", "severity", "to_dict"]

    def __str__(self) -> str:
        from nbmonitor.views.card import card_text

        return card_text(self)

    def __repr__(self) -> str:
        return f"<Card {self.id}: {self.title}>"

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        from nbmonitor.views.card import card_bundle

        return card_bundle(self)


def as_card(diagnosis: Diagnosis) -> Card:
    return Card(**vars(diagnosis))
