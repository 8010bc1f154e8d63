"""Long calls of the library. A thread inside one runs no signal's handler, so they get a thread of their own."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait

from ._library import library

# A signal that another thread has received does not end the main one's wait, so that looks up this often.
_SIGNAL_SECONDS = 0.1


@contextlib.contextmanager
def beside(work: Callable[[], None], give_up: Callable[[Future[None]], object]) -> Iterator[None]:
    """Do work while a "with" block runs, and then wait for it and raise its failure.

    If the block or the wait raises, as at Ctrl-C, and the work has started, give_up gets its outcome first.
    """
    library()
    outcome: Future[None] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                work()
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)

    try:
        try:
            threading.Thread(target=run, name="gpumem call", daemon=True).start()
        except RuntimeError:  # Python is exiting, or out of threads.
            run()
        yield
        while not wait([outcome], _SIGNAL_SECONDS).done:
            pass
    except BaseException:
        if not outcome.cancel():
            give_up(outcome)
        raise
    outcome.result()


def abandonably(work: Callable[[], None], undo: Callable[[], None]) -> None:
    """Do work that cannot be cancelled. At Ctrl-C it goes on by itself, and undo follows if it succeeds."""

    def undo_success(outcome: Future[None]) -> None:
        if not outcome.exception():
            undo()

    with beside(work, lambda outcome: outcome.add_done_callback(undo_success)):
        pass
