"""Another order of adding, imitated on one device: every sum's result is moved up or down by its last bit.

Moving the weights would not do. Under autocast their last bit is rounded away before any kernel sees it.
"""

import functools
import os
import re
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.simulated import Simulated
from abreast._tools.verify.record import Precision
from abreast._torch.modes import OperatorMode, no_function_modes
from abreast._torch.virtual_cards import on_cards

_PRODUCTS = r"^((add|b|badd|addb)?m[mv]|dot|linear|matmul|einsum)$"
_CONVOLUTIONS = r"convolution|^conv(\dd|_transpose)|rnn|lstm|gru"
_OTHERS = r"(batch|layer|group|rms)_norm|attention|^embedding.*backward"
_TF32 = Precision(2.0**-10, "tf32")
_COARSEST_MOVE = 2.0**-6  # more would make it another model
_ONE_PLACE = 0.75  # of the dtype's epsilon, rounds to one unit in the last place whatever the mantissa


@functools.cache
def _family(name: str) -> str | None:
    return next((family for family in (_PRODUCTS, _CONVOLUTIONS, _OTHERS) if re.search(family, name)), None)


def _precision(result: Tensor, family: str | None) -> Precision:
    is_on_real_card = result.is_cuda and Simulated.current is None
    if is_on_real_card and result.dtype is torch.float32 and family in (_PRODUCTS, _CONVOLUTIONS):
        backends: Any = torch.backends
        if (backends.cuda.matmul if family == _PRODUCTS else backends.cudnn.conv).fp32_precision == "tf32":
            return _TF32
    return Precision(torch.finfo(result.dtype).eps, str(result.dtype).removeprefix("torch."))


class RoundingNoise(OperatorMode):
    """`places` is how far, in units of the last place. Its negative moves every element the other way."""

    def __init__(self, places: int) -> None:
        super().__init__()
        self.coarsest: Precision | None = None
        self._places = places
        self._process = os.getpid()
        self._generators: dict[torch.device, torch.Generator] = {}  # the script's must not advance

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_function_modes():  # virtual cards would take one of autograd's own calls for the script's
            result = op(*args, **(kwargs or {}))
        if not isinstance(op, _torch.OpOverload) or op.namespace != "aten" or os.getpid() != self._process:
            return result
        name, is_backward = op.overloadpacket.__name__, _torch.backward_id() >= 0
        family = _family(name)
        # A sum in the script's own code may be a count, which no order of adding changes.
        if family is not None or (is_backward and name == "sum"):
            results = result if isinstance(result, tuple | list) else [result]
            for each in results if is_backward else results[:1]:  # the others are kept for backward
                if type(each) is Tensor and each.is_floating_point() and _is_dense(each):
                    on_cards(self._move, each, _precision(each, family))
        return result

    def _move(self, result: Tensor, precision: Precision) -> None:
        self.coarsest = max(self.coarsest or precision, precision)
        if result.device not in self._generators:
            self._generators[result.device] = torch.Generator(result.device).manual_seed(0)
        signs = torch.empty_like(result).bernoulli_(0.5, generator=self._generators[result.device]).mul_(2).sub_(1)
        move = max(-_COARSEST_MOVE, min(self._places * precision.last_bit, _COARSEST_MOVE))
        result.addcmul_(result.nan_to_num(0, 0, 0), signs, value=_ONE_PLACE * move)


def _is_dense(tensor: Tensor) -> bool:
    is_plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    return is_plain and tensor.element_size() > 1 and 0 not in tensor.stride()
