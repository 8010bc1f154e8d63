"""What keeps memory alive: a tensor or an export refers to a lease, and a lease to a chunk and a session."""

import weakref
from collections.abc import Callable
from functools import partial

from ._cuda import GPU, find_gpu
from ._errors import Error
from ._host import HOST, Host
from ._reaper import Chore, get_reaper
from ._wire import Connection, Frame

_VERSION = 1
_LEASES_PER_RELEASE = 100_000


class Session:
    """A connection that has said hello."""

    def __init__(self, path: str, timeout: float | None, model: str | None) -> None:
        self.connection = Connection(path, timeout)
        self.connection.ask({"op": "hello", "version": _VERSION, "model": model or ""}, self._greet)
        if model and self.model != model:
            raise Error("the owner is an older release, whose model has no name; name none, or upgrade it")
        self.reaper = get_reaper()
        self.chunks: weakref.WeakValueDictionary[int, Region] = weakref.WeakValueDictionary()
        self._finished: list[int] = []

    def _greet(self, frame: Frame, fds: list[int]) -> None:
        version, backend = frame["version"], frame["device"]["backend"]
        if version != _VERSION or backend not in ("cuda", "host"):
            raise Error(f"the owner speaks version {version!r} for a {backend!r} device; upgrade this package")
        self.device: GPU | Host = find_gpu(frame["device"]["uuid"]) if backend == "cuda" else HOST
        self.metadata: dict[str, str] = dict(frame.get("metadata") or {})
        self.model: str | None = frame.get("model")

    def finish(self, lease: int, keep: object) -> None:
        """On the reaper's thread, add a lease to the next release message."""
        if not self._finished:
            self.reaper.add(Chore(self._release))
        self._finished.append(lease)

    def _release(self) -> None:
        leases, self._finished = self._finished, []
        for start in range(0, len(leases), _LEASES_PER_RELEASE):
            self.connection.tell({"op": "release", "leases": leases[start : start + _LEASES_PER_RELEASE]})


class Region:
    """Mapped memory, which is given back some time after its last reference has gone."""

    def __init__(
        self, address: int, size: int, give_back: Callable[[int, int], None], after: GPU | Host | None = None
    ) -> None:
        self.address, self.size = address, size
        self._end = partial(get_reaper().add, Chore(partial(give_back, address, size), after))

    def __del__(self) -> None:
        self._end()


class Lease:
    """The owner's promise not to reuse a tensor's memory."""

    __slots__ = ("_number", "chunk", "device", "exposed", "reaper", "session")

    def __init__(self, session: Session, number: int) -> None:
        self.session, self._number = session, number
        self.device, self.reaper = session.device, session.reaper
        self.chunk: Region | None = None
        self.exposed = False  # whether any work can have been queued on it

    def __del__(self, chore: type[Chore] = Chore, bind: type[partial[None]] = partial) -> None:
        # The defaults are there because a module's names may be gone at exit. The chore keeps the chunk mapped.
        session = self.session
        release = bind(session.finish, self._number, self.chunk)
        session.reaper.add(chore(release, session.device if self.exposed else None))
