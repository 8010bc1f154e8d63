import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from gpumem import _library, _model
from models import MIB, write_rows
from rig import eventually


def expect_ctrl_c_to_end(load, folder, in_headers):
    """The server stalls at the model's headers or its tensors. It goes on only once the load has raised."""
    content = write_rows(folder / "rows.safetensors", 2, 8 * MIB).read_bytes()
    calls, first_stall, returned, gave_up = [], threading.Lock(), threading.Event(), threading.Event()

    class Stalling(BaseHTTPRequestHandler):
        def do_GET(self):
            if in_headers or "model_open" in calls:
                if first_stall.acquire(blocking=False):
                    os.kill(os.getpid(), signal.SIGUSR1)  # A job in the background ignores SIGINT.
                if not returned.wait(20):
                    gave_up.set()
                if not in_headers:
                    return
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            part = range(len(content))[int(first) : int(last) + 1 if last else None]
            self.send_response(206)
            self.send_header("ETag", '"1"')
            self.send_header("Content-Range", f"bytes {part.start}-{part.stop - 1}/{len(content)}")
            self.send_header("Content-Length", str(len(part)))
            self.end_headers()
            self.wfile.write(content[part.start : part.stop])

        def log_message(self, *arguments):
            pass

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch, ThreadingHTTPServer(("127.0.0.1", 0), Stalling) as server:
        patch.setattr(_model, "call", lambda name, *arguments: (_library.call(name, *arguments), calls.append(name)))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with pytest.raises(KeyboardInterrupt):
                load(f"http://127.0.0.1:{server.server_port}/rows.safetensors")
            assert not gave_up.is_set()
            returned.set()
            eventually(lambda: "model_close" in calls)
        finally:
            returned.set()
            server.shutdown()
            signal.signal(signal.SIGUSR1, before)
