"""Loading from servers, and around the page cache."""

import os
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gpumem
import numpy as np
import pytest
from interrupts import expect_ctrl_c_to_end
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


@pytest.mark.parametrize("in_headers", [False, True])
def test_ctrl_c_ends_a_load(tmp_path, in_headers):
    expect_ctrl_c_to_end(lambda url: gpumem.load(url, DEVICE), tmp_path, in_headers)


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
        (gpumem.Error, "lost a slash", Path(shard).absolute(), {}),
        (FileNotFoundError, "start it with http", shard.removeprefix("http://"), {}),
        (ValueError, "NUL", shard, {"token": "hush\0"}),
        (ValueError, "line break", shard, {"headers": {"A": "hush\nB: c"}}),
        (TypeError, "headers is a list", shard, {"headers": ["A: hush"]}),
        (TypeError, "a header is a list", shard, {"headers": {"A": ["hush"]}}),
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
