"""Loading from servers, and around the page cache."""

import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gpumem
import numpy as np
import pytest
from gpumem import _model
from models import CASES, DEVICE, EXPECTED, MIB, write_rows

ACCESS = {"token": "hush", "headers": {"X-Team": "blue"}}


class Handler(SimpleHTTPRequestHandler):
    """Python's own server ignores ranges."""

    def __init__(self, *arguments):
        super().__init__(*arguments, directory=CASES)

    def do_GET(self):
        if (self.headers["Authorization"], self.headers["X-Team"]) != ("Bearer hush", "blue"):
            return self.send_error(401)
        return super().do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_a_folder_loads_from_a_url(url):
    weights, local = gpumem.load(url + "sharded/", "host", **ACCESS), gpumem.load(CASES / "sharded", "host")
    assert set(weights) == set(EXPECTED["sharded"])
    for name, tensor in weights.items():
        assert np.array_equal(np.from_dlpack(tensor.as_bytes()), np.from_dlpack(local[name].as_bytes()))
    assert [read.method for read in weights.reads] == ["sequential"] * 2


def test_ctrl_c_cancels_a_load(tmp_path, monkeypatch):
    content = write_rows(tmp_path / "rows.safetensors", 2, 8 * MIB).read_bytes()
    loading, returned, gave_up = threading.Event(), threading.Event(), threading.Event()

    class Stalling(BaseHTTPRequestHandler):
        def do_GET(self):
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            part = range(len(content))[int(first) : int(last) + 1 if last else None]
            if loading.is_set():
                if first_request.acquire(blocking=False):
                    os.kill(os.getpid(), signal.SIGUSR1)  # A job in the background ignores SIGINT.
                if not returned.wait(20):
                    gave_up.set()
                return
            self.send_response(206)
            self.send_header("ETag", '"1"')
            self.send_header("Content-Range", f"bytes {part.start}-{part.stop - 1}/{len(content)}")
            self.send_header("Content-Length", str(len(part)))
            self.end_headers()
            self.wfile.write(content[part.start : part.stop])

        def log_message(self, *arguments):
            pass

    first_request = threading.Lock()
    monkeypatch.setattr(_model.Model, "warn_of_notes", lambda _: loading.set())
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with ThreadingHTTPServer(("127.0.0.1", 0), Stalling) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with pytest.raises(KeyboardInterrupt):
                gpumem.load(f"http://127.0.0.1:{server.server_port}/rows.safetensors", DEVICE)
            assert not gave_up.is_set()
        finally:
            returned.set()
            server.shutdown()
            signal.signal(signal.SIGUSR1, before)


def test_secrets_are_not_shown(url):
    shard = url.replace("//", "//me:hush@") + "sharded/model-00001-of-00002.safetensors?signature=hush"
    with pytest.warns(UserWarning, match="only part of a model") as caught:
        gpumem.load(shard, DEVICE, **ACCESS)
    assert "hush" not in str(caught[0].message)
    for error, text, path, options in [
        (gpumem.Error, "401", shard, {}),
        (FileNotFoundError, "404", url + "absent?signature=hush", ACCESS),
        (gpumem.NotFoundError, "no tensor", shard, ACCESS | {"names": ["absent"]}),
        (gpumem.Error, "lost a slash", Path(shard), {}),
        (ValueError, "NUL", shard, {"token": "hush\0"}),
        (ValueError, "line break", shard, {"headers": {"A": "hush\nB: c"}}),
        (ValueError, "True, False or None", shard, {"direct_io": "on"}),
    ]:
        with pytest.raises(error, match=text) as raised:
            gpumem.load(path, DEVICE, **options)
        assert "hush" not in str(raised.value)


def test_direct_io_can_be_forced_either_way(tmp_path):
    path = write_rows(tmp_path / "rows.safetensors", 2, MIB)
    assert [read.method for read in gpumem.load(path, DEVICE, direct_io=False).reads] == ["buffered"]
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("the file system has no direct I/O")
    weights = gpumem.load(path, "host", direct_io=True)
    assert [(read.file, read.method) for read in weights.reads] == [(str(path), "direct")]
    assert (np.from_dlpack(weights["2"]) == 2).all()
