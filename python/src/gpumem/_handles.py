"""What a group and its memory have in common."""

from ._errors import BusyError
from ._library import call


class JointHandle:
    """A handle of the library's that all the ranks make and close together. It is 0 once closed."""

    _handle: int

    def __reduce__(self) -> str:
        raise TypeError(f"{self!r} cannot be pickled or copied; every rank makes its own")

    def _open(self) -> int:
        if not self._handle:
            raise ValueError(f"{self!r} is closed")
        return self._handle

    def _close_with(self, function: str) -> None:
        """Every failure but BusyError closes the handle too."""
        try:
            call(function, self._handle)
        except BusyError:
            raise
        except Exception:
            self._forget()
            raise
        self._forget()

    def _forget(self) -> None:
        self._handle = 0
