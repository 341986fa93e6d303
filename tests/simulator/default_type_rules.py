"""What torch does once a card's tensor type is the default. Run as a script, it checks that on two CUDA devices."""

import numpy
import torch

# `c` is a float32 tensor on the CPU.
RULES = {
    "torch.zeros(2).type()": "torch.cuda.HalfTensor",
    "torch.arange(2).type()": "torch.cuda.LongTensor",
    "torch.normal(0.0, 1.0, (2,)).type()": "torch.cuda.HalfTensor",
    "torch.tensor([1.0]).type()": "torch.cuda.HalfTensor",
    "torch.as_tensor(numpy.ones(2)).type()": "torch.cuda.DoubleTensor",
    "torch.as_tensor(c).type()": "torch.FloatTensor",
    "torch.asarray([1.0]).type()": "torch.HalfTensor",
    "torch.from_numpy(numpy.ones(2)).type()": "torch.DoubleTensor",
    "torch.zeros(2, device='cpu').type()": "torch.HalfTensor",
    "torch.zeros_like(c).type()": "torch.FloatTensor",
    "torch.Tensor(2, 3).type()": "torch.cuda.HalfTensor",
    "torch.Tensor([1, 2]).type()": "torch.cuda.HalfTensor",
    "torch.Tensor(c).type()": "torch.FloatTensor",
    "torch.FloatTensor([1, 2]).type()": "torch.FloatTensor",
    "torch.cuda.FloatTensor([1, 2]).type()": "torch.cuda.FloatTensor",
    "c.type(torch.Tensor).type()": "torch.cuda.HalfTensor",
    "torch.zeros(2).type(torch.FloatTensor).type()": "torch.FloatTensor",
    "torch.nn.Linear(2, 2).weight.type()": "torch.cuda.HalfTensor",
    "torch.zeros(2).get_device()": 1,
    "torch.Tensor(2).get_device()": 1,
    "repr(c)": "tensor([1.], device='cpu', dtype=torch.float32)",
    "torch.Tensor(2, device='cpu')": "RuntimeError",
    "torch.zeros(2, pin_memory=True)": "RuntimeError",
    "torch.randperm(2, generator=torch.Generator())": "RuntimeError",
    "torch.set_default_tensor_type(torch.cuda.LongTensor)": "TypeError",
}


def outcomes():
    names = {"torch": torch, "numpy": numpy, "c": torch.ones(1)}
    torch.set_default_tensor_type("torch.cuda.HalfTensor")
    found = {}
    with torch.cuda.device(1):
        for expression in RULES:
            try:
                found[expression] = eval(expression, names)
            except (RuntimeError, TypeError) as error:
                found[expression] = type(error).__name__
    return found


if __name__ == "__main__":
    assert (found := outcomes()) == RULES, found.items() - RULES.items()
