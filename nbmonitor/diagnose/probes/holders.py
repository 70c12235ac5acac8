"""Finds the variables that hold the most memory."""

import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from nbmonitor.diagnose.messages import Message
from nbmonitor.diagnose.probes.datasets import attributes
from nbmonitor.diagnose.probes.tensors import plain
from nbmonitor.diagnose.variables import frames_inward_out, is_a, stored
from nbmonitor.diagnose.wording import size

_MOST_OBJECTS = 10_000  # for each variable, so that a huge list cannot use up the probes' time
_SMALLEST = 1 << 20
_SHOWN = 5


class Holder(NamedTuple):
    name: str
    kind: str
    held: int  # bytes
    complete: bool
    keeps_graphs: bool  # a collection of results that still have their autograd history

    def __str__(self) -> str:
        graphs = ", and the graphs behind its tensors" if self.keeps_graphs else ""
        return f"{self.name} ({self.kind}): {'' if self.complete else 'at least '}{size(self.held)}{graphs}"


def largest_holders(message: Message, namespace: Mapping[str, Any], on_gpu: bool) -> list[Holder]:
    """Memory that several variables share counts for the first of them only."""
    scopes = [namespace, *(variables for frame, variables in frames_inward_out(message) if frame.is_users)]
    variables = [(name, value) for scope in scopes for name, value in list(scope.items())]
    seen = {id(namespace)}
    storages: set[int] = set()
    holders = [
        _measure(name, value, on_gpu, seen, storages)
        for name, value in variables
        if not name.startswith("_") and name not in ("In", "exit", "quit", "get_ipython")
    ]
    notable = [holder for holder in holders if holder.held >= _SMALLEST or holder.keeps_graphs]
    return sorted(notable, key=lambda holder: (not holder.keeps_graphs, -holder.held))[:_SHOWN]


def _measure(name: str, root: object, on_gpu: bool, seen: set[int], storages: set[int]) -> Holder:
    held = graphs = visited = 0
    pending = deque([root])
    while pending and visited < _MOST_OBJECTS:
        value = pending.pop()
        visited += 1
        if id(value) in seen:
            continue
        seen.add(id(value))
        if (view := plain(value)) is not None:
            if view.is_meta or view.is_cpu == on_gpu:
                continue
            storage = view.untyped_storage()
            held += 0 if storage.data_ptr() in storages else storage.nbytes()
            storages.add(storage.data_ptr())
            graphs += type(value) is sys.modules["torch"].Tensor and not stored(value, "is_leaf")
        elif is_a(value, "numpy.ndarray") or type(value) in (bytes, bytearray, str):
            held += 0 if on_gpu else _host_bytes(value, pending)
        else:
            pending.extend(islice(_contents(value), _MOST_OBJECTS))
    return Holder(name, type(root).__name__, held, not pending, graphs > 2 and type(root) in (list, dict))


def _host_bytes(value: Any, pending: deque[object]) -> int:
    if not is_a(value, "numpy.ndarray"):
        return len(value)
    base = stored(value, "base")
    if base is not None:  # a view, or a mapped file
        pending.append(base)
        return 0
    return int(stored(value, "nbytes") or 0)


def _contents(value: Any) -> Iterable[object]:
    if type(value) in (list, tuple, set, deque):
        return value  # type: ignore[no-any-return]
    if type(value) in (dict, OrderedDict, defaultdict):
        return value.values()  # type: ignore[no-any-return]
    if issubclass(type(value), (type, ModuleType, FunctionType)) or type(value) in (int, float):
        return ()
    return attributes(value).values()
