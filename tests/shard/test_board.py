"""Large collectives through shared memory. Threads stand in for ranks, with slots so small that rounds are many."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import ON_CPU, run_script

from abreast._devices import board


@pytest.fixture(params=[2, 3, 5])
def on_boards(request, tmp_path, monkeypatch):
    monkeypatch.setattr(board, "SLOT_BYTES", 640)
    paths = [tmp_path / str(rank) for rank in range(request.param)]
    assert all(map(board.reserve, paths))
    barrier = threading.Barrier(len(paths), timeout=30)

    def run(function):
        with ThreadPoolExecutor(len(paths)) as pool:
            return list(
                pool.map(lambda rank: function(board.Board(paths, rank, barrier.wait), rank), range(len(paths)))
            )

    return run, len(paths)


@pytest.mark.parametrize("length", [1, 7, 1001])
@pytest.mark.parametrize("dtype", [torch.float64, torch.int32, torch.uint8])
def test_adding_up_and_sharing_make_an_all_reduce(on_boards, length, dtype):
    run, count = on_boards
    terms = torch.randint(50, (count, length)).to(dtype)
    expected, longest = terms.sum(0).to(dtype), -(-length // count)

    def reduce(own, rank):
        shares = [terms[rank, at * longest : (at + 1) * longest] for at in range(count)]
        own.add_up(shares, shares[rank], longest)
        own.share(shares[rank], shares, longest)
        return own.sent_bytes

    assert sum(run(reduce)) == 2 * (count - 1) * expected.nbytes  # as much as a ring sends
    assert torch.equal(terms, expected.expand_as(terms))


def test_dealing(on_boards):
    run, count = on_boards
    pieces, received = torch.randn(count, 333), torch.empty(count, 333)
    run(lambda own, rank: own.deal(list(pieces) if rank == 1 else [], received[rank], 1))
    assert torch.equal(received, pieces)


@pytest.mark.slow
def test_ranks_use_sockets_where_there_is_no_room_for_slots(tmp_path):
    source = """
    import torch
    from abreast._split.session import Session

    model = torch.nn.Linear(600, 600)
    model(torch.ones(4, 600)).sum().backward()
    print(model.weight.grad.unique().tolist(), Session.current.devices.shared_bytes > model.weight.nbytes / 2)
    """
    resource = pytest.importorskip("resource")
    limited = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))}
    assert run_script(tmp_path, source, env=ON_CPU).stdout == "[4.0] True\n"
    assert run_script(tmp_path, source, env=ON_CPU, **limited).stdout == "[4.0] False\n"


@pytest.mark.slow
def test_ranks_that_part_in_a_large_collective_end_the_job(tmp_path):
    source = """
    import torch
    from abreast._split.session import Session

    ranks = Session.current.devices
    ranks.all_reduce([torch.ones(3_000_000 if ranks.rank else 100_000)])()
    print("went on")
    """
    done = run_script(tmp_path, source)
    assert (done.returncode, done.stdout, "train.py:5" in done.stderr) == (1, "", True), done.stderr
