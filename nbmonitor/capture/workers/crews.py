"""Keeps track of the workers behind each DataLoader iterator, without keeping the iterator alive."""

import collections
import functools
import multiprocessing
import os
import shutil
import weakref
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from nbmonitor import scratch
from nbmonitor.capture.patches import Function, Patches, hide_frame
from nbmonitor.capture.workers.lookout import with_sightings
from nbmonitor.capture.workers.record import read_worker, read_workers
from nbmonitor.capture.workers.startup import Startup
from nbmonitor.faults import Feature
from nbmonitor.store.loading import LoaderSettings, Worker


class Crew:
    """The workers of one iterator, which may be none."""

    def __init__(self, loader: Any, processes: list[Any], folder: Path | None) -> None:
        self.settings = settings_of(loader)
        self.loader = weakref.ref(loader)
        # `for batch in DataLoader(dataset)` drops the loader at once. A plain list has no weak references.
        self.dataset = weakref.ref(loader.dataset) if hasattr(loader.dataset, "__weakref__") else lambda: None
        self.pids = [process.pid for process in processes]
        self._processes = processes
        self._folder = folder
        self._owner = os.getpid()
        self._last_seen: list[Worker] = []

    def workers(self) -> list[Worker]:
        return self._last_seen or read_workers(self._folder, self._processes)

    def worker_at_work(self, number: int) -> Worker:
        """For another thread, which must not ask for an exit code: that reaps the worker before torch."""
        return with_sightings(self._folder, read_worker(self._folder, number, self.pids[number], None))

    def disband(self) -> None:
        """An error ends the user's `for` loop, and so its iterator, before there is a card to fill in."""
        if os.getpid() != self._owner:  # a forked child is collecting its copy of the iterator
            return
        if any(process.exitcode for process in self._processes):
            self._last_seen = self.workers()
            _bereaved.append(self)
        self._processes = []
        _remove(self._folder)


_crews: weakref.WeakKeyDictionary[Any, Crew] = weakref.WeakKeyDictionary()
_bereaved: collections.deque[Crew] = collections.deque(maxlen=8)


def crew_of(iterator: Any) -> Crew | None:
    return _crews.get(iterator)


def live_iterators() -> list[tuple[Any, Crew]]:
    """Safe in any thread: `keyrefs` copies the keys in one step."""
    iterators = (reference() for reference in _crews.keyrefs())
    return [(each, crew) for each in iterators if each is not None and (crew := _crews.get(each))]


def awaited_number(iterator: Any) -> int | None:
    """The worker that owes the next batch."""
    task = getattr(iterator, "_task_info", {}).get(getattr(iterator, "_rcvd_idx", None))
    return task[0] if task else None


def crew_with(pids: list[int]) -> Crew | None:
    crews = (*_crews.values(), *reversed(_bereaved))
    return next((crew for crew in crews if set(pids) & set(crew.pids)), None)


def settings_of(loader: Any) -> LoaderSettings:
    context = loader.multiprocessing_context or multiprocessing
    return LoaderSettings(
        num_workers=loader.num_workers,
        batch_size=loader.batch_size,
        prefetch_factor=loader.prefetch_factor,
        persistent_workers=loader.persistent_workers,
        # Without `allow_none`, asking would fix the method, and a later `set_start_method` would raise.
        start_method=context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0],
    )


def install(patches: Patches, feature: Feature) -> None:
    patches.wrap(DataLoader, "_get_iterator", functools.partial(_enlisting, feature))


def _enlisting(feature: Feature, original: Function) -> Function:
    def _get_iterator(loader: Any) -> Any:
        startup = None
        if feature.on:
            with feature:
                startup = _lend_startup(loader)
        folder = startup.folder if startup else None
        try:
            iterator = original(loader)
        except BaseException as error:
            _remove(folder)
            hide_frame(error)
            raise
        finally:
            if startup is not None:
                vars(loader)["worker_init_fn"] = startup.users_own
        if feature.on:
            with feature:
                crew = _crews[iterator] = Crew(loader, getattr(iterator, "_workers", []), folder)
                if crew.pids:
                    weakref.finalize(iterator, _disband, feature, crew)
        return iterator

    return _get_iterator


def _lend_startup(loader: Any) -> Startup | None:
    """Only while the workers start. Another thread may be starting this same loader."""
    settings = vars(loader)
    if not loader.num_workers or "worker_init_fn" not in settings or type(loader.worker_init_fn) is Startup:
        return None
    try:
        folder = scratch.new_folder("workers")
    except OSError:
        folder = None
    startup = settings["worker_init_fn"] = Startup(folder, loader.worker_init_fn)
    return startup


def _disband(feature: Feature, crew: Crew) -> None:
    with feature:
        crew.disband()


def _remove(folder: Path | None) -> None:
    if folder is not None:
        shutil.rmtree(folder, ignore_errors=True)
