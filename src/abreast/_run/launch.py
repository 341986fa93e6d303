"""Which devices a node has, and a follower's process for each. Importing this does not import torch."""

import os
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection

from abreast._base.errors import UsageError
from abreast._base.limits import cores
from abreast._base.words import tell
from abreast._comm.crew import Crew, Member
from abreast._run.cluster import LOOPBACK, Place, interface_of

_DEVICES_WITHOUT_CARDS = 2


def place_devices(
    wanted: int | None, place: Place | None = None, *, simulate: bool = False
) -> tuple[int, tuple[int, ...]]:
    """How many devices this node has, and the card of each."""
    import torch

    from abreast._comm.machine_advice import on_old_driver, on_small_shared_memory

    count, first = 0 if simulate else torch.cuda.device_count(), 0
    if count and (remark := on_old_driver()) is not None:
        tell(remark)
        count = 0
    if not count:
        return wanted or (_DEVICES_WITHOUT_CARDS if place is None or not place.is_found else 1), ()
    if place is not None and count >= place.on_machine > 1:  # with fewer, the scheduler has handed the cards out
        count //= place.on_machine
        first = place.index_on_machine * count
    if wanted is not None and wanted > count:
        raise UsageError(
            f"-n {wanted} needs {wanted} GPUs and only {count} can be seen: use -n {count}, "
            'or set CUDA_VISIBLE_DEVICES="" to run on the CPU.'
        )
    if (wanted or count) > 1 and "NCCL_SHM_DISABLE" not in os.environ and (remark := on_small_shared_memory(count)):
        tell(remark)
        os.environ["NCCL_SHM_DISABLE"] = "1"
    return wanted or count, tuple(range(first, first + (wanted or count)))


def threads_for_each(devices: int) -> int:
    return max(1, cores() // devices)


def network_variables(address: str, *, has_nodes: bool) -> dict[str, str]:
    """Left alone, gloo and NCCL go by the host's name, which often leads to another network."""
    if (interface := interface_of(address)) is None:
        return {}
    ours = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}  # or eth1 would match eth10
    return {name: os.environ.get(name, value) if has_nodes else value for name, value in ours.items()}


def start_crew(
    counts: Sequence[int],
    node: int = 0,
    cards: Sequence[int] = (),
    address: str = LOOPBACK,
    links: Mapping[int, Connection] | None = None,
) -> Crew:
    """A node's followers. `links` are node 0's to the others, and are handed over to couriers."""
    own, members = _devices_of(counts, node), []
    for index, device in enumerate(own):
        card, spare = (cards[index], cards[0]) if cards else (index, 0)
        arguments = {"device": device, "card": card, "spare": spare, "neighbours": len(own)}
        name = f"follower {device}" + f", on node {node}," * (node > 0)
        members += [Member(name, "abreast._run.follower", [device], arguments)] if device else []
    for other, link in (links or {}).items():
        devices = _devices_of(counts, other)
        held = f"follower {devices[0]}" if len(devices) == 1 else f"followers {devices[0]} to {devices[-1]}"
        arguments = {"link": link.fileno(), "node": f"node {other}, with {held},"}  # type: ignore[dict-item]
        members.append(
            Member(f"the courier to node {other}", "abreast._comm.links", devices, arguments, [link.fileno()])
        )
    environment = network_variables(address, has_nodes=len(counts) > 1)
    environment["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS") or str(threads_for_each(len(own)))
    # C++ prints its own warnings where no Python binding has called it, and the lead's kernels give the same.
    environment["TORCH_CPP_LOG_LEVEL"] = os.environ.get("TORCH_CPP_LOG_LEVEL") or "ERROR"
    try:
        return Crew(members, environment)
    except OSError as error:
        raise UsageError(f"the followers could not be started ({error.strerror}): try a smaller -n.") from None
    finally:
        for link in (links or {}).values():
            link.close()


def _devices_of(counts: Sequence[int], node: int) -> range:
    return range(sum(counts[:node]), sum(counts[: node + 1]))
