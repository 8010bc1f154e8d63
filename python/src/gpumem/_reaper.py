"""The thread that gives memory back once nothing uses it.

A finalizer can run on any thread, with any lock held, so finalizers only put a chore in the reaper's queue. Once the
interpreter is shutting down nobody serves the queue, and memory stays mapped for whatever still points into it.
"""

import atexit
import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ._cuda import GPU
from ._errors import BusyError
from ._exports import registry
from ._host import Host

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25  # seconds between looks at the exports
_FIRST_RETRY, _LONGEST_RETRY = 0.25, 60.0  # seconds after a wait for the device has failed
_PATIENCE_AT_EXIT = 5.0

_log = logging.getLogger("gpumem")
_FAILURE = "gpumem: could not give memory back: %s"


class Chore(NamedTuple):
    action: Callable[[], object]
    after: GPU | Host | None = None  # the device whose queued work must finish first


class Reaper:
    def __init__(self) -> None:
        self._chores: queue.SimpleQueue[Chore] = queue.SimpleQueue()
        self.add = self._chores.put  # safe in a finalizer
        self.turn = threading.RLock()  # held while chores are done
        self._pause = _LONGEST_PAUSE
        self._stopping = False
        self._unsettled: list[Chore] = []  # work or a capture was in their way, so they wait for the next batch
        self._retry_at, self._retry_after = 0.0, _FIRST_RETRY
        self._thread = threading.Thread(target=self._run, name="gpumem reaper", daemon=True)
        self._thread.start()

    def watch_exports(self) -> None:
        if self._pause > _FIRST_PAUSE:
            self._pause = _FIRST_PAUSE
            self.add(Chore(lambda: None))

    def stop(self) -> None:
        """Release what is unused by now, and leave the driver before it shuts down."""
        self._stopping = True
        self.add(Chore(lambda: None))
        self._thread.join(_PATIENCE_AT_EXIT)

    def _run(self) -> None:
        while not self._stopping or registry.sweep() or not self._chores.empty():
            busy = self._serve()
            self._pause = _FIRST_PAUSE if registry.sweep() or busy else min(self._pause * 1.5, _LONGEST_PAUSE)

    def _serve(self) -> bool:
        idle = self._pause == _LONGEST_PAUSE and not (registry.live or self._unsettled or self._stopping)
        try:
            batch = [self._chores.get(timeout=60 if idle else self._pause)]
        except queue.Empty:
            if not self._unsettled or time.monotonic() < self._retry_at:
                return False
            batch = []
        with self.turn:
            while not self._chores.empty():
                batch.append(self._chores.get())
            self._perform(batch)
        return True

    def _perform(self, batch: list[Chore]) -> None:
        batch, self._unsettled = self._unsettled + batch, []
        settled = {device: _attempt(device.synchronize) for device in {chore.after for chore in batch} if device}
        for chore in batch:
            if (chore.after is not None and not settled[chore.after]) or not _finish(chore):
                self._unsettled.append(chore)
        self._retry_at = time.monotonic() + self._retry_after
        self._retry_after = min(2 * self._retry_after, _LONGEST_RETRY) if self._unsettled else _FIRST_RETRY


def _attempt(action: Callable[[], object]) -> bool:
    try:
        action()
    except Exception as error:
        _log.warning(_FAILURE, error)
        return False
    return True


def _finish(chore: Chore) -> bool:
    """Report whether the chore is over, well or badly. It is not while the library knows of a graph capture."""
    try:
        chore.action()
    except BusyError:
        return False
    except Exception as error:
        _log.warning(_FAILURE, error)
    return True


_reaper: Reaper | None = None
_starting = threading.Lock()


def get_reaper() -> Reaper:
    global _reaper
    with _starting:
        if _reaper is None:
            _reaper = Reaper()
        return _reaper


@contextlib.contextmanager
def defer_releases() -> Iterator[None]:
    """Release nothing inside the block. Put it round a CUDA graph capture, which a release would break."""
    with get_reaper().turn:
        yield


@atexit.register
def _stop() -> None:
    if _reaper:
        _reaper.stop()


def _forget() -> None:
    """A forked child has no reaper thread, and what it inherits is its parent's to release."""
    global _reaper, _starting
    _reaper, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_forget)
