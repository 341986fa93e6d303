"""What the launchers of a job tell one another, by way of node 0: their ranks' notes, and how the job has ended."""

import contextlib
from pathlib import Path
from time import monotonic
from types import TracebackType
from typing import NamedTuple

import torch.distributed as dist

from abreast._devices.ledger import Excerpt, Ledger
from abreast._devices.links import Link, await_traffic, star
from abreast._devices.network import Network
from abreast._devices.ranks import kernel_failure_path

_SECONDS_TO_PART = 3


class Verdict(NamedTuple):
    status: int
    cause: str = ""
    log: str = ""  # of a rank other than the lead


class _News(NamedTuple):
    excerpts: dict[int, Excerpt]
    failures: dict[int, str]  # the error of each rank's last failed kernel
    codes: dict[int, int]  # of the processes that have exited


class Relay:
    """In a job of one node it has no links, and nothing to do."""

    def __init__(self, network: Network, ledger: Ledger, folder: Path) -> None:
        self.network = network
        self.verdict: Verdict | None = None  # another node's
        self.codes: dict[int, int] = {}
        self._ledger = ledger
        self._folder = folder
        self._links: dict[int, Link] = {}
        if network.has_nodes:
            store = dist.PrefixStore("launchers", network.store(folder))
            self._links = star(store, network.node, range(len(network.counts)), network.address, network.secret)
        self._silences = dict.fromkeys(self._links, 0.0)
        self._failures: dict[int, str] = {}
        self._sent = dict.fromkeys(range(network.ranks), 0)

    def __enter__(self) -> "Relay":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        """Closing a socket with unread bytes would drop what it has yet to send."""
        deadline = monotonic() + _SECONDS_TO_PART
        for link in self._links.values():
            link.send(None)
        while monotonic() < deadline and self._links:
            await_traffic(self._links.values(), 0.05)
            for node, link in list(self._links.items()):
                link.flush()
                if None in link.receive() or not link.is_open or self._silences[node] > _SECONDS_TO_PART:
                    self._links.pop(node).connection.close()

    def failure(self, rank: int) -> str:
        with contextlib.suppress(FileNotFoundError):
            self._failures[rank] = kernel_failure_path(self._folder, rank).read_text(errors="replace")
        return self._failures.get(rank, "")

    def exchange(self, codes: dict[int, int], seconds: float) -> None:
        """Called once in every `seconds`."""
        self.codes |= codes
        if not self._links:
            return
        local = self.network.local_ranks
        for node, link in self._links.items():
            self._silences[node] += seconds
            for message in link.receive():
                self._silences[node] = 0
                if isinstance(message, _News):
                    for rank in message.excerpts.keys() - set(local):
                        self._ledger.copy_in(rank, message.excerpts[rank])
                    self._failures |= message.failures
                    self.codes |= message.codes
                elif message is None:
                    link.is_open = False
                else:
                    self.verdict = self.verdict or message
        told = local if self.network.node else range(self.network.ranks)
        excerpts = {rank: self._ledger.excerpt(rank, self._sent[rank]) for rank in told}
        self._sent |= {rank: max(excerpt.notes) for rank, excerpt in excerpts.items() if excerpt.notes}
        failures = {rank: text for rank in told if (text := self.failure(rank))}
        for link in self._links.values():
            link.flush() if link.unsent else link.send(_News(excerpts, failures, self.codes))

    def announce(self, verdict: Verdict) -> None:
        for link in self._links.values():
            link.send(verdict)

    def lost(self, limit: float) -> str | None:
        """Which node can no longer be heard, and how."""
        for node, link in self._links.items():
            if not link.is_open:
                return f"the launcher of node {node} has gone"
            if self._silences[node] > limit:
                return f"node {node} has not been heard for {limit:g} seconds: its link or its machine is down"
        return None
