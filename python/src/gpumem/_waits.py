"""Waiting for an owner to start, and for it to replace a model."""

import errno
import math
import os
import select
import time
from collections.abc import Callable

from ._errors import PeerGoneError
from ._memory import Session
from ._wire import Frame

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.2  # seconds


def connect(path: str, timeout: float | None, model: str | None, wait: float) -> Session:
    """Try again for wait seconds while nothing listens, or the owner is silent, as it is while it loads."""
    deadline, pause = time.monotonic() + wait, _FIRST_PAUSE
    while True:
        try:
            return Session(path, timeout, model)
        except OSError as error:
            absent = isinstance(error, PeerGoneError | TimeoutError) or error.errno in (
                errno.ENOENT,
                errno.ECONNREFUSED,
            )
            if not absent or time.monotonic() >= deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def wait_for_newer(open_session: Callable[[], Session], generation: int, timeout: float | None) -> int:
    """The wait is on a socket of its own, so the connection stays free. open_session raises once it has been closed."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    current, watches = 0, list[int]()

    def accept(frame: Frame, fds: list[int]) -> None:
        nonlocal current
        if not frame.get("more") and (current := int(frame["generation"])) <= generation:
            watches.append(os.dup(fds[0]))

    while True:
        try:
            open_session().connection.ask({"op": "watch", "generation": generation}, accept)
            if current > generation:
                return current
            poller = select.poll()
            poller.register(watches[0], select.POLLIN)
            while not poller.poll(1000 * min(max(deadline - time.monotonic(), 0), _LONGEST_PAUSE)):
                open_session()
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"the owner had no generation above {generation} within {timeout} s")
        finally:
            while watches:
                os.close(watches.pop())
