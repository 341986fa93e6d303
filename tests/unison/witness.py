"""Runs `effects.py`, with a web server to talk to, and collects what it has seen and left behind."""

import json
import socket
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

from support import COMMAND, ON_CPU

EFFECTS = str(Path(__file__).with_name("effects.py"))
INPUT = "first line\nsecond line\n"
# These hold the time, an address or a random identifier.
UNLIKE = (".pt", ".npz", ".h5", "latest")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.hits[self.path] += 1
        body = {"/large": bytes(3_000_000), "/count": str(self.server.hits["/count"]).encode()}.get(self.path, b"gone")
        self.send_response(404 if body == b"gone" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Set-Cookie", "flavour=oat")
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def serving():
    """Yields the environment that names the server, and its count of requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server.hits = Counter()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        ports = {"SERVER": server.server_port, "CLOSED_SERVER": closed.getsockname()[1]}
        addresses = {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}
        yield {**ON_CPU, **addresses, "no_proxy": "127.0.0.1", "MPLBACKEND": "agg"}, server.hits
        server.shutdown()


class Witness(NamedTuple):
    seen: list  # by each rank
    folder: Path
    hits: Counter

    def files(self, name):
        paths = (path for path in (self.folder / name).rglob("*") if path.is_file())
        return {str(path.relative_to(self.folder)): path.name.endswith(UNLIKE) or path.read_bytes() for path in paths}


def witness(folder, groups, ranks=None):
    command = [*COMMAND, "run", "-n", str(ranks)] if ranks else [sys.executable]
    with serving() as (environment, hits):
        done = subprocess.run(
            [*command, EFFECTS, *groups], cwd=folder, env=environment, input=INPUT, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr
    return Witness(json.loads(done.stdout), folder, hits)


def assert_as_one_process(ours, plain, name):
    expected = plain.seen[0][name]
    for seen in [expected, *(each[name] for each in ours.seen)]:
        assert not (isinstance(seen, dict) and "error" in seen), seen["error"]
        assert seen == expected
    assert ours.files(name) == plain.files(name)
