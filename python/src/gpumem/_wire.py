"""Frames and descriptors on the owner's socket. See docs/protocol.md."""

import array
import contextlib
import json
import os
import socket
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ._errors import Error, NotFoundError, OutOfMemoryError, PeerGoneError, printable

Frame = dict[str, Any]

_MAX_FRAME = 16 << 20
_MAX_PATH = 107
_DESCRIPTOR_ROOM = socket.CMSG_SPACE(16 * 4)
_REFUSALS: dict[str, type[Error]] = {"not-found": NotFoundError, "no-room": OutOfMemoryError}

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def close_on_fork(sock: socket.socket) -> socket.socket:
    """A child that kept the socket open would hide its parent's death from the owner."""
    _sockets.add(sock)
    return sock


def _close_inherited() -> None:
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_inherited)


def _connect(sock: socket.socket, path: str) -> None:
    """A path that is too long for a socket's address is reached through a descriptor of its folder."""
    folder, name = os.path.split(path)
    if len(os.fsencode(path)) <= _MAX_PATH or not folder:
        sock.connect(path)
        return
    fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        sock.connect(f"/proc/self/fd/{fd}/{name}")
    finally:
        os.close(fd)


class Connection:
    """Open for as long as anything refers to it."""

    def __init__(self, path: str, timeout: float | None) -> None:
        self._path = path
        self._socket = close_on_fork(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
        self._asking, self._sending = threading.Lock(), threading.Lock()
        try:
            self._socket.settimeout(timeout)
            _connect(self._socket, path)
        except OSError as error:
            self._socket.close()
            reason = f"cannot attach: {error.strerror or error}; check that the owner is serving this socket"
            raise OSError(error.errno, reason, path) from None

    def __del__(self) -> None:
        if hasattr(self, "_socket"):
            self._socket.close()

    def tell(self, message: Frame) -> None:
        """Send a message, unless the connection has ended."""
        text = json.dumps(message).encode()
        if len(text) > _MAX_FRAME:
            raise Error(f"the request has {len(text)} bytes, and the limit is {_MAX_FRAME}; ask for less at a time")
        with self._sending:
            try:
                self._socket.sendall(len(text).to_bytes(4, "little") + text, socket.MSG_NOSIGNAL)
            except BaseException as error:
                self._hang_up(socket.SHUT_WR)  # the owner's reason may still be there to read
                if not isinstance(error, OSError):
                    raise

    def ask(self, request: Frame, accept: Callable[[Frame, list[int]], None]) -> None:
        """Give accept each frame of the reply, even after it has failed on one. The descriptors are then closed."""
        if self._socket.fileno() < 0:
            raise Error("this attachment belongs to the process that forked this one; attach again")
        with self._asking:
            try:
                self.tell(request)
                failure = self._read_reply(accept)
            except BaseException:
                self._hang_up(socket.SHUT_RDWR)  # the rest of the reply would pass for the next one
                raise
        if failure:
            try:
                raise failure
            finally:
                del failure  # or its traceback would hold leases until the next garbage collection

    def _read_reply(self, accept: Callable[[Frame, list[int]], None]) -> Error | None:
        failure, more = None, True
        while more:
            fds: list[int] = []
            try:
                frame = self._read_frame(fds)
                more = frame.get("more", False)
                try:
                    if refusal := frame.get("error"):
                        kind = _REFUSALS.get(refusal.get("code"), Error)
                        raise kind(f"the owner of {self._path!r} refused: {printable(refusal.get('message'))}")
                    accept(frame, fds)
                except Error as error:
                    failure = failure or type(error)(*error.args)
            except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
                raise Error(f"{self._path!r} does not speak gpumem's protocol: {printable(error)}") from None
            finally:
                for fd in fds:
                    os.close(fd)
        return failure

    def _read_frame(self, fds: list[int]) -> Frame:
        size = int.from_bytes(self._read(4, fds), "little")
        if size > _MAX_FRAME:
            raise ValueError(f"it sent a frame of {size} bytes")
        frame: Frame = json.loads(self._read(size, fds))
        return frame

    def _read(self, size: int, fds: list[int]) -> bytearray:
        data = bytearray()
        while len(data) < size:
            try:
                part, extras, flags, _ = self._socket.recvmsg(
                    size - len(data), _DESCRIPTOR_ROOM, socket.MSG_CMSG_CLOEXEC
                )
            except TimeoutError:
                raise TimeoutError(f"the owner of {self._path!r} was silent for {self._socket.timeout} s") from None
            except ConnectionError:
                part, extras, flags = b"", [], 0
            for level, kind, payload in extras:
                if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                    fds.extend(array.array("i", payload))
            if flags & socket.MSG_CTRUNC:
                raise Error("this process has too many open files to receive the owner's memory; raise ulimit -n")
            if not part:
                raise PeerGoneError(f"the connection to {self._path!r} has ended; attach again")
            data += part
        return data

    def _hang_up(self, how: int) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(how)
