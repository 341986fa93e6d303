"""`torch.set_default_tensor_type(torch.cuda.FloatTensor)`, the old way to make new tensors on the current card.

Torch keeps that choice in C++, which must see only CPU tensors. So it is told the dtype, and the machine the rest.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from abreast._base.patching import patched
from abreast._simulator.machine import CPU
from abreast._simulator.torch_calls import Calls
from abreast._torch import cuda_runtime, modes


@contextmanager
def default_tensor_types(calls: Calls) -> Iterator[None]:
    """Accept a card's tensor type as the default, and afterwards put back the default that there was."""
    on_card, undo = ExitStack(), ExitStack()

    def set_type(stock: Callable[[Any], None], kind: Any) -> None:
        is_cuda, dtype = getattr(kind, "is_cuda", False) is True, torch.get_default_dtype()
        stock(getattr(torch, kind.__name__) if is_cuda else kind)
        undo.callback(torch.set_default_dtype, dtype)
        on_card.close()
        if is_cuda:
            on_card.enter_context(patched(calls.machine, is_card_default=True))
            on_card.enter_context(patched(Tensor, __new__=_constructor(calls)))
            on_card.enter_context(cuda_runtime.cuda_as_default_device())

    with undo, on_card, cuda_runtime.around_default_type(set_type):
        yield


def _constructor(calls: Calls) -> Any:
    """`torch.Tensor(...)`, which no mode sees."""
    stock, machine = Tensor.__new__, calls.machine

    def construct(kind: type, /, *args: Any, device: Any = None, **kwargs: Any) -> Tensor:
        if args and isinstance(args[0], Tensor):  # the result is an alias
            return stock(kind, *args, **kwargs)
        card = machine.place_named("cuda" if device is None else device)
        if card is None or card == CPU:
            given = torch.device(device).type
            raise RuntimeError(f"legacy constructor expects device type: cuda but device type: {given} was passed")
        with modes.no_function_modes():
            made: Tensor = calls.run(stock, [kind, *args], kwargs, card)
            if machine.place_of(made) != card:  # it shares an array's memory
                made.data = calls.move(made, card)
        return made

    return staticmethod(construct)
