"""A place in a message where a rule's pattern matched, and the words to quote from it."""

import functools
import re
from dataclasses import dataclass

from nbmonitor.diagnose.messages import Message

_MOST_BEFORE = 400
_MOST_AFTER = 900
_BOUNDED = {" ": r"\s{0,200}", "*": "{0,1000}", "+": "{1,1000}"}
_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\\\]]){1,80}\]| (?![?*+{])|[*+]")  # escapes and classes stay as they are
# A sentence that was wrapped between words: the first line has not ended, or the second has not begun.
_SOFT_BREAK = re.compile(r"(?<=[^\n]{30})(?:(?<![.!?\n])\n *(?=[a-z\d(\['\"<`/])|(?<=[a-z,:])\n *(?=\S))")


@functools.cache
def compile_pattern(pattern: str) -> re.Pattern[str]:
    """A space stands for any white space, or none: wrapping adds line breaks, and can lose a space.

    Every repeat gets a bound, so that no rule's search can take quadratic time.
    """
    return re.compile(_TOKEN.sub(lambda token: _BOUNDED.get(token[0], token[0]), pattern))


@dataclass(frozen=True)
class Clue:
    message: Message
    match: re.Match[str]

    def __getitem__(self, group: str) -> str:
        """A named group, or "" if the pattern that matched has none of that name."""
        start, end = self.match.span(group) if group in self.match.re.groupindex else (0, 0)
        return " ".join(self.message.text[start:end].split())

    @property
    def quote(self) -> str:
        """The whole line that matched, word for word."""
        text, (start, end) = self.message.text, self.match.span()
        first, last = max(0, start - _MOST_BEFORE), end + _MOST_AFTER
        line_start = text.rfind("\n", first, start) + 1 or first
        onward = _SOFT_BREAK.sub(" ", text[line_start:last])
        matched_lines = _SOFT_BREAK.sub(" ", text[line_start:end]).count("\n") + 1
        lines = onward.split("\n")
        quote = "\n".join(lines[:matched_lines]).strip()
        cut_before = line_start == first and first > 0 and text[first - 1] != "\n"
        cut_after = len(lines) <= matched_lines and last < len(text)
        return f"{'… ' * cut_before}{quote}{' …' * cut_after}"
