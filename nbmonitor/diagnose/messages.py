"""The parts that a failure is made of, alike for a live exception and for a text."""

import functools
import re
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

_OUR_FOLDER = Path(__file__).parents[1].as_posix() + "/"
_LIBRARY_FILE = re.compile(
    r"/(?:site|dist)-packages/|/lib(?:64)?/python[\d.]*t?/|/[Ll]ib/(?:multiprocessing|concurrent)/"
    r"|^<(?:frozen|string|__array_function__|decorator-gen|timed)|(?:^|/)torch/|\.pyx$"
)
_PYTHONS_OWN_ON_WINDOWS = re.compile(r"\\[Ll]ib\\{1,2}\w+\.py$")
_LONGEST_FRAME = 1000  # characters that are searched; a flattened paste can make a source line endless

_PLAIN_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\uff1a\uff0c\uff08\uff09", "''\"\":,()")


@dataclass(frozen=True)
class Frame:
    file: str  # "Cell 7" where a pasted traceback names a cell, and empty where a paste lost the name
    line: int | None = None
    function: str = ""
    source: str = ""
    live: FrameType | None = field(default=None, compare=False, repr=False)  # read it through `variables`

    def __post_init__(self) -> None:
        if self.function.startswith("<cell line"):  # IPython 7 renames a cell's code
            object.__setattr__(self, "function", "<module>")

    @property
    def path(self) -> str:
        """The file with forward slashes, on any system."""
        return re.sub(r"\\+", "/", self.file)

    @property
    def is_users(self) -> bool:
        is_library = _LIBRARY_FILE.search(self.path) or _PYTHONS_OWN_ON_WINDOWS.search(self.file)
        return not (is_library or self.path.startswith(_OUR_FOLDER))

    @functools.cached_property
    def searchable(self) -> str:
        return f"{self.path}:{self.function} {self.source}"[:_LONGEST_FRAME]


@dataclass(frozen=True, eq=False)
class Message:
    """An exception, a warning, or a stretch of other output. Its text holds no frame's source, except for
    the `raise` at which a paste was cut off.

    An error that a DataLoader passed on from a worker is one message: the worker's own exception, with the
    main process's frames followed by the worker's.
    """

    text: str  # as printed, so an exception starts with its type
    kind: str = ""  # "OSError" or "UserWarning", without the module; empty for other output
    frames: tuple[Frame, ...] = ()  # outermost first
    worker: int | None = None  # the DataLoader worker that raised it
    rank: int | None = None
    chain: int | None = None  # shared by exceptions that were raised from, or while handling, each other

    @functools.cached_property
    def searchable(self) -> str:
        """The text, with curled quotes and full-width punctuation made plain. Every position is the same."""
        return self.text.translate(_PLAIN_PUNCTUATION)

    @property
    def raised(self) -> bool:
        return self.chain is not None

    @property
    def in_loader(self) -> bool:
        """Whether it was raised while a DataLoader loaded or collated samples."""
        return self.worker is not None or self.passes_through(
            r"utils/data/_utils/(?:fetch|collate)|:_worker_loop"
        )

    def passes_through(self, pattern: str) -> bool:
        """Whether a frame matches, written as `path/with/slashes.py:function source`."""
        return any(re.search(pattern, frame.searchable) for frame in self.frames)
