"""Which ranks lie on which node, and how they find one another."""

import datetime
import secrets
from dataclasses import dataclass, field
from pathlib import Path

import torch.distributed as dist

SECONDS_TO_JOIN = 600


@dataclass(frozen=True)
class Network:
    """A node is one launcher with its ranks. torchrun and Slurm may put several on a machine."""

    counts: tuple[int, ...]  # of each node's ranks
    node: int = 0  # this one
    address: str = "127.0.0.1"  # at which the other nodes reach this one
    master: tuple[str, int] | None = None  # the store of the rendezvous
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)

    @property
    def ranks(self) -> int:
        return sum(self.counts)

    @property
    def has_nodes(self) -> bool:
        return len(self.counts) > 1

    @property
    def local_ranks(self) -> range:
        return range(sum(self.counts[: self.node]), sum(self.counts[: self.node + 1]))

    def store(self, folder: Path) -> dist.Store:
        if self.master is None:
            return dist.FileStore(str(folder / "store"), self.ranks)
        store = dist.TCPStore(*self.master, timeout=datetime.timedelta(seconds=SECONDS_TO_JOIN))
        return dist.PrefixStore(self.secret[:8].hex(), store)  # torchrun's store outlives a restart
