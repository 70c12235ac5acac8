"""A background thread that does one thing regularly, and at once when asked."""

import queue
import threading
from collections.abc import Callable
from typing import TypeVar

from nbmonitor.faults import Feature

T = TypeVar("T")


class Ticker:
    def __init__(self, name: str, action: Callable[[], None], seconds: float | Callable[[], float]) -> None:
        """`seconds` lie between rounds, unless one is asked for."""
        self._feature = Feature(name)
        self._action = action
        self._seconds = seconds if callable(seconds) else lambda: seconds
        self._stopping = False
        # Unlike a condition, a simple queue cannot be left locked by an interrupt.
        self._requests: queue.SimpleQueue[queue.SimpleQueue[None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=f"nbmonitor: {name}", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        """Start a round soon, without waiting for it."""
        self._requests.put(None)

    def tick(self, timeout: float) -> None:
        """Wait for a round that starts after this call, but no longer than `timeout` seconds."""
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            done: queue.SimpleQueue[None] = queue.SimpleQueue()
            self._requests.put(done)
            _next(done, timeout)

    def stop(self, timeout: float) -> None:
        """End after one last round."""
        self._stopping = True
        self.wake()
        self._thread.join(timeout)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            done = _next(self._requests, self._seconds())
            is_last = self._stopping and self._requests.empty()
            if self._feature.on:
                with self._feature:
                    self._action()
            if done is not None:
                done.put(None)


def _next(waiting: "queue.SimpleQueue[T]", timeout: float) -> "T | None":
    try:
        return waiting.get(timeout=timeout)
    except queue.Empty:
        return None
