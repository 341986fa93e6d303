"""The stand-in counts the bytes that cross between host and card, whichever call moves them."""

import pytest
from support import write_script

from stand_in.running import python

pytestmark = pytest.mark.stand_in

COPIES = """
    import ctypes, json, torch
    from stand_in.counts import counting

    host, pinned = torch.ones(1000), torch.ones(500).pin_memory()
    card = torch.empty(1000, device="cuda")
    library, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t
    on_host, on_card = (ctypes.c_void_p(each.data_ptr()) for each in (host, card))
    BY_ADDRESS = 4
    copies = {
        "upload": lambda: host.cuda(),
        "pinned upload": lambda: pinned.to("cuda", non_blocking=True),
        "download": lambda: card[:250].cpu(),
        "pinned download": lambda: pinned.copy_(card[:500], non_blocking=True),
        "item": lambda: card[0].item(),
        "on the card": lambda: card.clone(),
        "to another card": lambda: card.to("cuda:1"),
        "by address": lambda: library.cudaMemcpy(on_card, on_host, size(40), BY_ADDRESS),
        "rows": lambda: library.cudaMemcpy2DAsync(on_host, size(40), on_card, size(40), size(8), size(3), BY_ADDRESS),
    }
    moved = {}
    for name, copy in copies.items():
        with counting() as counts:
            copy()
        moved[name] = counts.bytes_to_card, counts.bytes_to_host
    print(json.dumps(moved))
"""


def test_each_copy_is_counted_by_its_direction(tmp_path):
    outcome = python(tmp_path, write_script(tmp_path, COPIES))
    assert outcome.status == 0, outcome.errors
    assert outcome.answer == {
        "upload": [4000, 0],
        "pinned upload": [2000, 0],
        "download": [0, 1000],
        "pinned download": [0, 2000],
        "item": [0, 4],
        "on the card": [0, 0],
        "to another card": [0, 0],
        "by address": [40, 0],
        "rows": [0, 24],
    }
