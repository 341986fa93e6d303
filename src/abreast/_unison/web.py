"""An HTTP request is sent once, by the lead, and its response streams to every rank.

That makes one download of a download, and one run of a tracker's run, with no knowledge of either.
"""

import functools
import io
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from abreast._patching import patched
from abreast._unison.calls import Calls, Role, standing_for
from abreast._unison.imports import Patcher
from abreast._unison.streams import LeadsStream

_PIECE = 1 << 16
_Patches = Iterator[AbstractContextManager[None]]


class _Head(NamedTuple):
    status: int
    reason: str
    headers: list[tuple[str, str]]


class _Exchange(NamedTuple):
    """What the lead has of a response."""

    head: _Head
    read: Callable[[int], bytes]
    close: Callable[[], object]


_ACCEPTED = _Head(200, "OK", [("Content-Type", "application/json")])


class Requests:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._numbers = itertools.count()

    def patchers(self) -> list[tuple[str, Patcher]]:
        clients = [("urllib.request", self._urllib), ("requests.adapters", self._requests)]
        return [*clients, ("httpx", self._httpx), ("httpx2", self._httpx)]

    def _once(self, method: str, send: Callable[[], _Exchange]) -> tuple[_Head, Any] | None:
        """The response's head and body, or None if this rank is to send the request as it would anyway."""
        role, key = self._calls.here()
        if role is Role.ASIDE and method.upper() not in ("GET", "HEAD"):
            # Trackers report from threads, which cannot ask the lead. Its script may wait long for them.
            self._calls.ranks.decisions.lead_has_own_work = True
            if not self._calls.is_lead:
                return _ACCEPTED, io.BytesIO(b"{}")
        if role is not Role.TOGETHER:
            return None
        own: list[_Exchange] = []

        def really() -> tuple[_Head, int]:
            own.append(send())
            return own[0].head, next(self._numbers)

        with self._calls.at_length():
            outcome = self._calls.decide((key, "request"), really, lambda: None)
        if outcome is None:
            return None
        read, close = own[0][1:] if own else (None, None)
        return outcome[0], io.BufferedReader(LeadsStream(self._calls, ("body", outcome[1]), read, close), _PIECE)

    def _urllib(self, module: Any) -> _Patches:
        stock = module.AbstractHTTPHandler.do_open

        def do_open(handler: Any, kind: Any, request: Any, **options: Any) -> Any:
            def send() -> _Exchange:
                real = stock(handler, kind, request, **options)
                return _Exchange(_Head(real.status, real.reason, real.getheaders()), real.read1, real.close)

            if (shared := self._once(request.get_method(), send)) is None:
                return stock(handler, kind, request, **options)
            response = _parsed(module.http.client, shared[0], request.get_method())
            response.fp, response.chunked = shared[1], False  # the lead has joined the chunks
            response.url, response.msg = request.get_full_url(), response.reason
            return response

        yield patched(module.AbstractHTTPHandler, do_open=standing_for(stock, do_open))

    def _requests(self, module: Any) -> _Patches:
        import http.client

        import urllib3

        stock = module.HTTPAdapter.send

        def send_once(adapter: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
            def send() -> _Exchange:
                real = stock(adapter, request, *args, **kwargs)
                head = _Head(real.status_code, real.reason, list(real.raw.headers.items()))
                read = functools.partial(getattr(real.raw, "read1", real.raw.read), decode_content=False)
                return _Exchange(head, read, real.close)

            if (shared := self._once(request.method, send)) is None:
                return stock(adapter, request, *args, **kwargs)
            head, body = shared
            raw = urllib3.HTTPResponse(
                body,
                urllib3.HTTPHeaderDict([each for each in head.headers if each[0].lower() != "transfer-encoding"]),
                head.status,
                reason=head.reason,
                preload_content=False,
                decode_content=False,
                original_response=_parsed(http.client, head, request.method),  # for its cookies
                request_method=request.method,
            )
            return adapter.build_response(request, raw)

        yield patched(module.HTTPAdapter, send=standing_for(stock, send_once))

    def _httpx(self, module: Any) -> _Patches:
        stock = module.HTTPTransport.handle_request

        class Body(module.SyncByteStream):  # type: ignore[misc, name-defined]
            def __init__(self, stream: Any) -> None:
                self._stream = stream

            def __iter__(self) -> Iterator[bytes]:
                return iter(lambda: self._stream.read1(_PIECE), b"")

            def close(self) -> None:
                self._stream.close()

        def handle_request(transport: Any, request: Any) -> Any:
            def send() -> _Exchange:
                real = stock(transport, request)
                head = _Head(real.status_code, real.reason_phrase, real.headers.multi_items())
                return _Exchange(head, _reader(iter(real.stream)), real.close)

            if (shared := self._once(request.method, send)) is None:
                return stock(transport, request)
            return module.Response(shared[0].status, headers=shared[0].headers, stream=Body(shared[1]))

        yield patched(module.HTTPTransport, handle_request=standing_for(stock, handle_request))


class _Recorded(NamedTuple):
    """Stands for a socket."""

    data: bytes

    def makefile(self, mode: str) -> io.BytesIO:
        return io.BytesIO(self.data)


def _parsed(client: Any, head: _Head, method: str) -> Any:
    lines = [f"HTTP/1.1 {head.status} {head.reason}", *(f"{name}: {value}" for name, value in head.headers), "", ""]
    response = client.HTTPResponse(_Recorded("\r\n".join(lines).encode("latin-1", "replace")), method=method)
    response.begin()
    return response


def _reader(pieces: Iterator[bytes]) -> Callable[[int], bytes]:
    rest = io.BytesIO()

    def read(size: int) -> bytes:
        nonlocal rest
        if not (data := rest.read(size)):
            rest = io.BytesIO(next(filter(None, pieces), b""))
            data = rest.read(size)
        return data

    return read
