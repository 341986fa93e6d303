"""Messages between the processes of one job, in a star around the first of them. Nothing here blocks for long.

gloo would do for tensors, but it cannot be asked whether a message has come, and one silent peer stops it for good.
"""

import contextlib
import hmac
import pickle
import select
import socket
import struct
import threading
from collections.abc import Collection, Iterable
from typing import Any

from torch.distributed import Store

from abreast._devices.network import SECONDS_TO_JOIN

_LENGTH = struct.Struct("!Q")
_CHUNK = 1 << 18
_SECONDS_TO_GREET = 5


class Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(False)
        self.connection = connection
        self.is_open = True
        self.unsent = bytearray()
        self._unread = bytearray()
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.flush(_LENGTH.pack(len(data)) + data)

    def flush(self, more: bytes = b"") -> None:
        with self._sending:
            self.unsent += more
            try:
                while self.unsent:
                    del self.unsent[: self.connection.send(self.unsent)]
            except BlockingIOError:
                pass
            except OSError:  # `receive` notices, once it has read the peer's last words
                self.unsent.clear()

    def receive(self) -> list[Any]:
        """The messages that have arrived whole."""
        try:
            while self.is_open:
                self._unread += (data := self.connection.recv(_CHUNK))
                self.is_open = bool(data)
        except BlockingIOError:
            pass
        except OSError:
            self.is_open = False
        messages = []
        while len(self._unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._unread)[0]
            if len(self._unread) < end:
                break
            messages.append(pickle.loads(self._unread[_LENGTH.size : end]))
            del self._unread[:end]
        return messages


def await_traffic(links: Iterable[Link], seconds: float) -> None:
    poll = select.poll()
    for link in links:
        if link.is_open:
            poll.register(link.connection, select.POLLIN | select.POLLOUT * bool(link.unsent))
    poll.poll(1000 * seconds)


def star(store: Store, own: int, members: Collection[int], address: str, secret: bytes) -> dict[int, Link]:
    """Member 0 gets a link to each of the others, and they one to it. It listens on `address` until all have come."""
    if own:
        host, _, port = store.get("star").decode().rpartition(":")
        connection = socket.create_connection((host, int(port)), SECONDS_TO_JOIN)
        connection.sendall(secret + _LENGTH.pack(own))
        return {0: Link(connection)}
    links: dict[int, Link] = {}
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family, backlog=len(members) + 16) as server:
        server.settimeout(SECONDS_TO_JOIN)
        store.set("star", f"{address}:{server.getsockname()[1]}")
        while len(links) < len(members) - 1:
            connection = server.accept()[0]
            if (member := _greeter(connection, secret)) is None:
                connection.close()
            else:
                links[member] = Link(connection)
    return links


def _greeter(connection: socket.socket, secret: bytes) -> int | None:
    """Messages are pickles, so only a process that knows the job's secret may send any."""
    connection.settimeout(_SECONDS_TO_GREET)
    with contextlib.suppress(OSError, struct.error), connection.makefile("rb", buffering=0) as stream:
        greeting = b"".join(stream.read(1) or b"" for _ in range(len(secret) + _LENGTH.size))
        if hmac.compare_digest(greeting[: len(secret)], secret):
            return int(_LENGTH.unpack(greeting[len(secret) :])[0])
    return None
