"""Sockets that are missing, silent or not an owner's."""

import contextlib
import json
import os
import socket
import tempfile
import threading

import gpumem
import pytest


def frame(**members):
    text = json.dumps(members).encode()
    return len(text).to_bytes(4, "little") + text


HELLO = frame(version=1, device={"backend": "host"})
TENSOR = {"name": "x", "dtype": "uint8", "shape": [8], "size": 8, "lease": 1, "chunk": 1}


def taken(chunk_size=4096, **changes):
    return [HELLO, frame(chunks=[{"id": 1, "size": chunk_size}], tensors=[TENSOR | changes])]


@contextlib.contextmanager
def answering(replies):
    """Send each reply with a descriptor of 4,096 bytes, and then say nothing."""

    def serve():
        with listener.accept()[0] as client, contextlib.suppress(OSError):
            for reply in replies:
                client.recv(4096)
                socket.send_fds(client, [reply], [memory.fileno()])
            done.wait()

    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as memory:
        memory.truncate(4096)
        with socket.create_server(path := os.path.join(folder, "s"), family=socket.AF_UNIX) as listener:
            done, server = threading.Event(), threading.Thread(target=serve)
            server.start()
            try:
                yield path
            finally:
                done.set()
                server.join()


@pytest.mark.parametrize(
    ("replies", "words"),
    [
        ([b"HTTP/1.1 400 Bad Request\r\n"], "does not speak"),
        ([b"\2\0\0\0[]"], "does not speak"),
        ([b"\1\0\0\0\xff"], "does not speak"),
        ([frame(version=2, device={"backend": "host"})], "version 2"),
        ([frame(error={"code": "denied", "message": "not you\x1b[2J"})], r"refused: not you\\x1b"),
        (taken(offset=4090), "outside its chunk"),
        (taken(shape=[9000]), "has 8 bytes"),
        (taken(chunk_size=8192), "in a file of 4096"),
    ],
)
def test_nonsense_is_an_error(replies, words):
    with answering(replies) as path, pytest.raises(gpumem.Error, match=words):
        gpumem.attach(path)


def test_a_later_owners_additions_are_tolerated():
    with answering(taken(dtype="float3", colour="red")) as path:
        tensor = gpumem.attach(path)["x"]
    with pytest.raises(BufferError, match="as_bytes"):
        tensor.__dlpack__()
    assert tensor.as_bytes().__dlpack__()


def test_silence_times_out():
    with answering([HELLO]) as path, pytest.raises(TimeoutError, match="silent"):
        gpumem.attach(path, timeout=0.1)


def test_a_missing_socket(tmp_path):
    with pytest.raises(OSError, match="owner is serving"):
        gpumem.attach(tmp_path / "none")
