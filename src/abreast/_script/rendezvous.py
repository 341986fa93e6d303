"""The launchers of a job meet at the store of torchrun's rendezvous, and check that they mean the same job."""

import contextlib
import datetime
import json
import os
import platform
import re
import secrets
import signal
import socket
import sys
import time
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from abreast import __version__
from abreast._devices.network import SECONDS_TO_JOIN, Network
from abreast._errors import UsageError
from abreast._frames import printable
from abreast._script.cluster import Place, address_towards, is_loopback
from abreast._script.job import Program

_SECONDS_BEFORE_A_WORD = 15
_stores: list[dist.Store] = []  # node 0's is the server, which must outlive the meeting


def network_of(place: Place | None, ranks: int, program: Program, flags: Mapping[str, bool]) -> Network:
    if place is None:
        return Network((ranks,))
    master = f"{printable(place.host)}:{place.port}"
    try:
        address = address_towards(place.host)
    except OSError as error:
        raise UsageError(f"there is no way to {master} ({error.strerror}): give --master node 0's address.") from None
    same = {**_description(program), **flags, "--nnodes": place.nodes}
    own = {"ranks": ranks, "address": address, "secret": secrets.token_hex(32), "same": same}
    try:
        with _interruptible():
            nodes = _meet(place, own, master)
    except dist.DistError as error:
        cause = printable(str(error).splitlines()[0])
        raise UsageError(
            f"the nodes could not meet at {master}; check --master, or take a free port. {cause}"
        ) from None
    for node, theirs in enumerate(nodes):
        for name, value in theirs["same"].items():
            if value != (first := nodes[0]["same"].get(name)):
                raise UsageError(
                    f"nodes 0 and {node} differ in {name}: {first!r} and {value!r}. Make that the same on every node."
                )
    if is_loopback(address):  # a machine's own name often leads there
        address = next(
            (address_towards(each["address"]) for each in nodes if not is_loopback(each["address"])), address
        )
    counts = tuple(each["ranks"] for each in nodes)
    return Network(counts, place.node, address, (place.host, place.port), bytes.fromhex(nodes[0]["secret"]))


def _description(program: Program) -> dict[str, object]:
    """Paths may differ from node to node, so arguments are compared without their folders."""
    source = program.target if program.is_module else f"{zlib.crc32(Path(program.target).read_bytes()):08x}"
    return {
        "the module" if program.is_module else "the script's checksum": source,
        "the script's arguments": [re.sub(r"[^=]*/", "", each) for each in program.arguments],
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "abreast": __version__,
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED"),
    }


def _meet(place: Place, own: dict[str, Any], master: str) -> list[dict[str, Any]]:
    started = time.monotonic()
    has_spoken = False

    def pause(awaited: str) -> None:
        nonlocal has_spoken
        if time.monotonic() > started + SECONDS_TO_JOIN:
            raise UsageError(f"{awaited} did not come to {master} in {SECONDS_TO_JOIN // 60} minutes: start it too.")
        if time.monotonic() > started + _SECONDS_BEFORE_A_WORD and not has_spoken:
            has_spoken = True
            print(f"abreast: waiting for {awaited} at {master}.", file=sys.stderr, flush=True)
        time.sleep(0.1)

    serves = place.node == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    while not serves and not _is_listening(place):
        pause("node 0")
    patience = datetime.timedelta(seconds=SECONDS_TO_JOIN)
    _stores.append(dist.TCPStore(place.host, place.port, None, serves, patience, wait_for_workers=False))
    store = dist.PrefixStore(f"abreast-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", _stores[-1])
    if store.add(f"claims-{place.node}", 1) > 1:
        raise UsageError(f"node {place.node} is at {master} already: give each node its own --node-rank.")
    store.set(f"node-{place.node}", json.dumps(own))
    # Node 0 knows how many to wait for, even if this node was given another number.
    while not store.check(["node-0"]):
        pause("node 0")
    count = json.loads(store.get("node-0"))["same"]["--nnodes"]
    while absent := [node for node in range(count) if not store.check([f"node-{node}"])]:
        pause(f"node {absent[0]}")
    nodes = [json.loads(store.get(f"node-{node}")) for node in range(count)]
    store.add("informed", 1)
    while serves and store.add("informed", 0) < count:  # an error here would take the store away
        pause("the other nodes")
    return nodes if place.node < count else [*nodes, own]


def _is_listening(place: Place) -> bool:
    """The store's own retries fill the terminal with warnings."""
    try:
        socket.create_connection((place.host, place.port), 5).close()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Python's handler cannot run while the store waits."""
    before = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, before if before is signal.SIG_IGN else signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
