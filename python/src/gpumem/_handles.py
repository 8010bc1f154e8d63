"""What a group and its memory have in common."""

import contextlib
from concurrent.futures import Future

from ._background import beside
from ._errors import BusyError
from ._library import call

INTERRUPTED = "its wait was interrupted"


def fail_group(handle: int, reason: object) -> None:
    call("group_fail", handle, str(reason).replace("\0", " ").encode(errors="replace"))


class JointHandle:
    """A handle of the library's that all the ranks make and close together. It is 0 once closed."""

    _handle: int
    _group: int

    def __reduce__(self) -> str:
        raise TypeError(f"{self!r} cannot be pickled or copied; every rank makes its own")

    def _open(self) -> int:
        if not self._handle:
            raise ValueError(f"{self!r} is closed")
        return self._handle

    def _close_with(self, function: str) -> None:
        """Every failure but BusyError closes the handle too. Ctrl-C fails the group, which ends the wait."""

        def close() -> None:
            try:
                call(function, self._handle)
            except BusyError:
                raise
            except Exception:
                self._forget()
                raise
            self._forget()

        def give_up(outcome: Future[None]) -> None:
            with contextlib.suppress(ValueError):  # The group may have closed just now.
                fail_group(self._group, INTERRUPTED)
            outcome.exception()

        with beside(close, give_up):
            pass

    def _forget(self) -> None:
        self._handle = 0
