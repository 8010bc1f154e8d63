"""Waiting for the owner and signalling it, on a stream or from the CPU."""

import atexit
import contextlib
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from functools import partial

from ._counters import Page, reached
from ._cuda import GPU, LEGACY_STREAM
from ._errors import Error, PeerGoneError
from ._memory import Session
from ._reaper import Chore
from ._wire import Frame, close_on_fork

_GOODBYE_SECONDS = 2.0
_SPIN_SECONDS, _NAP, _LONGEST_NAP = 50e-6, 1e-3, 10e-3

_open_channels: "set[Channel]" = set()


class Channel:
    """Our nth wait passes at the owner's nth signal, and the other way round. Get one from Attachment.open_channel.

    A stream is a torch.cuda.Stream, a cupy.cuda.Stream, anything with __cuda_stream__, or a handle. None is the CPU.

    Attributes:
        name: The label that the owner sees.
    """

    def __init__(self, session: Session, name: str) -> None:
        self.name = name
        self._device, self._process = session.device, os.getpid()
        # A full queue blocks in the driver until the channel ends, so ending takes neither of these.
        self._waiting, self._signalling = threading.Lock(), threading.Lock()
        self._lock = threading.Lock()  # for the counts, and never held in the driver
        self._waits = self._signals = 0
        self._last_good: int | None = None  # the owner's count when the channel ended
        self._answered = threading.Event()
        session.connection.ask({"op": "channel", "name": name}, self._accept)
        _open_channels.add(self)
        threading.Thread(target=self._watch, args=[session], name="gpumem channel", daemon=True).start()

    def __repr__(self) -> str:
        return f"<gpumem.Channel {self.name!r}>"

    def _accept(self, frame: Frame, fds: list[int]) -> None:
        self._lifeline = close_on_fork(socket.socket(fileno=fds.pop(1)))
        self._lifeline.setblocking(True)
        try:
            self._page = Page(self._device, fds[0], frame["channel"])
        except BaseException:
            self._lifeline.close()
            raise

    def wait(self, stream: object = None, *, timeout: float | None = None) -> None:
        """Wait for the owner's next signal.

        A stream waits without holding up the caller. If the channel ends first the stream is let go, so call check
        before you trust its results. The CPU raises PeerGoneError then, or TimeoutError, which uses up no signal.
        """
        self._check_process()
        if stream is None:
            taken = partial(self._in_turn, self._waiting, self._take_signal)
            _poll(taken, self._await_store, timeout, "the owner's signal")
            return
        if timeout is not None:
            raise ValueError("a stream waits without a timeout; close the channel to let it go")
        gpu, handle = self._resolve(stream)
        with self._waiting:
            with self._lock:
                there = self._has_signal()
                self._waits += 1
            try:
                if not there:
                    gpu.queue_wait(handle, self._page.theirs.stream_address, self._waits % 2**32)
            except Error:
                self._waits -= 1
                raise

    def signal(self, stream: object = None, *, timeout: float | None = None) -> None:
        """Signal the owner once the work queued on the stream has finished, or given None, now.

        Signals land in order, so one from the CPU first waits for those that streams have yet to give. After timeout
        seconds it raises TimeoutError, and has given no signal.
        """
        self._check_process()
        if stream is None:
            _poll(partial(self._in_turn, self._signalling, self._give_signal), time.sleep, timeout, "earlier signals")
            return
        if timeout is not None:
            raise ValueError("a stream signals without holding up the caller, so it takes no timeout")
        gpu, handle = self._resolve(stream)
        with self._signalling:
            with self._lock:
                landed = self._signals_landed()
                self._signals += 1
            try:
                if not landed:
                    gpu.queue_wait(handle, self._page.ours.stream_address, (self._signals - 1) % 2**32)
                gpu.queue_store(handle, self._page.ours.stream_address, self._signals % 2**32)
            except Error:
                self._signals -= 1
                raise

    def check(self) -> None:
        """Raise PeerGoneError if a stream was let go without its signal. Synchronise the stream first."""
        if self._last_good is not None and not reached(self._last_good, self._waits):
            raise self._gone()

    def close(self) -> None:
        """End the channel and let the waiting streams of both sides go. Signals that are still queued are lost."""
        if os.getpid() != self._process:
            return
        self._end()
        if not self._answered.wait(_GOODBYE_SECONDS):
            self._shut(socket.SHUT_RD)

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _in_turn(self, turn: threading.Lock, attempt: Callable[[], bool]) -> bool:
        """Give up at once behind a call that is still queueing, so that a timeout holds."""
        if turn.locked():
            return False
        with turn, self._lock:
            return attempt()

    def _await_store(self, seconds: float) -> None:
        """An owner that signals from the CPU cuts this short."""
        if not self._page.theirs.sleep_while(self._waits % 2**32, seconds):
            time.sleep(min(seconds, _NAP))

    def _take_signal(self) -> bool:
        there = self._has_signal()
        self._waits += there
        return there

    def _give_signal(self) -> bool:
        landed = self._signals_landed()
        if landed:
            self._signals += 1
            self._page.ours.store(self._signals % 2**32)
        return landed

    def _has_signal(self) -> bool:
        if self._last_good is None:
            return reached(self._page.theirs.load(), self._waits + 1)
        if not reached(self._last_good, self._waits + 1):
            raise self._gone()
        return True

    def _signals_landed(self) -> bool:
        if self._last_good is not None:
            raise self._gone()
        return reached(self._page.ours.load(), self._signals)

    def _gone(self) -> PeerGoneError:
        return PeerGoneError(f"channel {self.name!r} has ended: the owner has died, or one side has closed it")

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise Error("this channel belongs to the process that forked this one; attach again")

    def _resolve(self, stream: object) -> tuple[GPU, int]:
        if not isinstance(self._device, GPU):
            raise ValueError(f"the stream is {stream!r}, but the host device has no streams; pass None")
        return self._device, _stream_handle(stream)

    def _end(self) -> None:
        with self._lock:
            if self._last_good is None:
                self._last_good = self._page.theirs.load()
        self._shut(socket.SHUT_WR)

    def _shut(self, how: int) -> None:
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(how)

    def _watch(self, session: Session) -> None:
        """Runs for the channel's life, and keeps the session open."""
        with contextlib.suppress(OSError):
            while self._lifeline.recv(64):
                pass
        self._end()
        # The owner has now read its last good count too, so neither side takes these stores for signals.
        self._let_streams_go()
        self._lifeline.close()
        self._answered.set()
        _open_channels.discard(self)
        for turn in self._waiting, self._signalling:  # calls that are still queueing
            self._let_streams_go_until(partial(turn.acquire, True))
            turn.release()
        passed = threading.Event()
        session.reaper.add(Chore(passed.set, after=self._device))
        self._let_streams_go_until(passed.wait)
        session.reaper.add(Chore(self._page.close))

    def _let_streams_go_until(self, wait: Callable[[float], bool]) -> None:
        """Again and again, because a late store from either side can lower a counter."""
        nap = _NAP
        while not wait(nap):
            self._let_streams_go()
            nap = min(2 * nap, 0.1)

    def _let_streams_go(self) -> None:
        for counter, count in (self._page.theirs, self._waits), (self._page.ours, self._signals - 1):
            if not reached(counter.load(), count):
                counter.store(count % 2**32)


def _stream_handle(stream: object) -> int:
    if protocol := getattr(stream, "__cuda_stream__", None):
        stream = (protocol() if callable(protocol) else protocol)[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or isinstance(handle, bool) or not 0 <= handle < 2**64:
        raise TypeError(f"{stream!r} is not a CUDA stream; pass PyTorch's or CuPy's, a handle, or None for the CPU")
    return handle or LEGACY_STREAM


def _poll(done: Callable[[], bool], sleep: Callable[[float], None], timeout: float | None, what: str) -> None:
    if timeout is not None and math.isnan(timeout):
        raise ValueError("timeout is nan; give seconds, or None for no limit")
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if timeout is not None and waited >= timeout:
            raise TimeoutError(f"waited {timeout} s for {what}")
        if waited > _SPIN_SECONDS:
            sleep(min(waited / 8, max(_NAP, waited / 100), _LONGEST_NAP))


@atexit.register
def _close_all() -> None:
    """A stream that still waited could hold up the exit."""
    for channel in list(_open_channels):
        channel.close()
