import random

import torch

from abreast._base.geometry import Window
from abreast._replay.fusing import _slicing


def test_a_window_that_slices_can_take_is_the_one_that_as_strided_gives():
    chance, memory, taken = random.Random(0), torch.arange(120), 0
    for _ in range(300):
        view = memory.view(chance.choice([(2, 3, 4, 5), (6, 20), (120,), (10, 1, 12)]))
        for _ in range(chance.randrange(4)):
            axis = chance.randrange(view.dim())
            start = chance.randrange(view.shape[axis])
            view = chance.choice(
                [
                    view.transpose(0, axis),
                    view.narrow(axis, start, chance.randint(1, view.shape[axis] - start)),
                    view.unsqueeze(axis).expand(*view.shape[:axis], 2, *view.shape[axis:]),
                    view.unfold(axis, min(2, view.shape[axis]), 1),
                    view[::2],
                ]
            )
        if (take := _slicing(Window.of(view), Window.of(memory))) is not None:
            taken += 1
            assert torch.equal(take(memory), view)
    assert taken > 150
