"""Stand-ins for cuDNN's recurrent layers, and for the fused cells."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast._ops.operators import RECURRENT_MODES, Call, aten
from abreast._simulator.kernels.stand_ins import require, stand_in_for, wide
from abreast._torch.modes import storage_of
from abreast._torch.respelling import autograd_within_kernel, gradients_within_kernel


def _layer_by_layer(
    layer: Callable[..., Any], between: Callable[[Tensor], Tensor], x: Tensor, state: Any, weights: Any, count: int
) -> list[Tensor]:
    """A stack of recurrent layers, from `layer(x, state, weights)`. An LSTM's state is a pair."""
    states: Sequence[Tensor] = [state] if isinstance(state, Tensor) else state
    directions, per_layer, finals = len(states[0]) // count, len(weights) // count, []
    for at in range(count):
        own = [each[at * directions : (at + 1) * directions] for each in states]
        own_weights = weights[at * per_layer : (at + 1) * per_layer]
        x, *final = layer(between(x) if at else x, own[0] if isinstance(state, Tensor) else own, own_weights)
        finals.append(final)
    return [x, *(torch.cat(each) for each in zip(*finals, strict=True))]


def _layers(call: Call, seed: int, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    op, generator = getattr(aten, RECURRENT_MODES[call.mode]), torch.Generator().manual_seed(seed)
    has_biases, p = any(each.dim() == 1 for each in weights), call.dropout * call.train

    def layer(x: Tensor, state: Any, weights: Sequence[Tensor]) -> Any:
        options = state, weights, has_biases, 1, 0.0, True, call.bidirectional
        if call.batch_sizes:
            return op.data(x, torch.tensor(call.batch_sizes), *options)
        return op.input(x, *options, call.batch_first)

    def dropout(x: Tensor) -> Tensor:
        return x * (torch.rand(x.shape, generator=generator) >= p) / (1 - p if p < 1 else 1) if p else x

    return _layer_by_layer(layer, dropout, x, states if len(states) > 1 else states[0], weights, call.num_layers)


class _Pass(NamedTuple):
    leaves: list[Tensor]  # the input, the states and the weights
    results: list[Tensor]


def _leaves(call: Call) -> list[Tensor]:
    """Copies on the CPU, so that torch runs the CPU's kernels on them."""
    states = [each for each in (call.hx, call.cx) if each is not None]
    require(all(each.is_contiguous() for each in states), "rnn: hx is not contiguous")
    require(bool(call.input.numel()), "cuDNN error: CUDNN_STATUS_BAD_PARAM")
    return [wide(each).detach().clone() for each in (call.input, *states, *call.weight)]


def _run(call: Call, seed: int, leaves: list[Tensor], *, records: bool) -> _Pass:
    first_weight = len(leaves) - len(call.weight)
    with autograd_within_kernel() if records else nullcontext():
        x, *others = (each.requires_grad_(records) for each in leaves)
        return _Pass(leaves, _layers(call, seed, x, others[: first_weight - 1], leaves[first_weight:]))


@stand_in_for(aten._cudnn_rnn)
def _forward(call: Call) -> Any:
    draws = call.dropout and call.train and call.num_layers > 1
    seed = int(call.dropout_state.view(torch.int32).add_(1)[0]) if draws else 0
    done = _run(call, seed, _leaves(call), records=call.train and not torch.is_inference_mode_enabled())

    def keep(reserve: Tensor) -> None:
        """As on a card, the reserve spares backward from running the layers again."""
        vars(storage_of(reserve))["forward_pass"] = done
        if seed:
            reserve[:4].view(torch.int32)[0] = seed

    output, hidden, *cell = (each.detach() for each in done.results)
    return output, hidden, next(iter(cell), None), keep


@stand_in_for(aten._cudnn_rnn_backward)
def _backward(call: Call) -> Any:
    require(call.train, "cudnn RNN backward can only be called in training mode")
    leaves, done = _leaves(call), getattr(storage_of(call.reserve), "forward_pass", None)
    if done is None or not all(map(torch.equal, leaves, done.leaves)):  # it goes by its own arguments
        seed = int(call.reserve[:4].view(torch.int32)[0]) if call.dropout and call.num_layers > 1 else 0
        done = _run(call, seed, leaves, records=True)
    given = [wide(each) for each in (call.grad_output, call.grad_hy, call.grad_cy)]
    of_x, of_hidden, *others = gradients_within_kernel(done.results, done.leaves, given)
    return of_x, of_hidden, None if call.cx is None else others[0], others[call.cx is not None :]


def _gates(call: Call, side: str, count: int) -> Sequence[Tensor]:
    gates, bias = wide(call.get(f"{side}_gates")), call.get(f"{side}_bias")
    return list((gates if bias is None else gates + bias).chunk(count, 1))


@stand_in_for(aten._thnn_fused_lstm_cell)
def _lstm_cell(call: Call) -> Any:
    admit, forget, new, emit = map(torch.add, _gates(call, "input", 4), _gates(call, "hidden", 4))
    gates = admit, forget, new, emit = admit.sigmoid(), forget.sigmoid(), new.tanh(), emit.sigmoid()
    cell = forget * call.cx + admit * new
    return emit * cell.tanh(), cell, torch.cat(gates, 1)


@stand_in_for(aten._thnn_fused_lstm_cell_backward_impl)
def _lstm_cell_backward(call: Call) -> Any:
    admit, forget, new, emit = wide(call.workspace).chunk(4, 1)
    squashed = wide(call.cy).tanh()
    of_hidden, of_cell = (0 if each is None else wide(each) for each in (call.grad_hy, call.grad_cy))
    of_cell = of_cell + of_hidden * emit * (1 - squashed**2)
    of_admit, of_forget = of_cell * new * admit * (1 - admit), of_cell * call.cx * forget * (1 - forget)
    of_new, of_emit = of_cell * admit * (1 - new**2), of_hidden * squashed * emit * (1 - emit)
    of_gates = torch.cat([of_admit, of_forget, of_new, of_emit], 1)
    return of_gates, of_cell * forget, of_gates.sum(0)


@stand_in_for(aten._thnn_fused_gru_cell)
def _gru_cell(call: Call) -> Any:
    given, own, state = _gates(call, "input", 3), _gates(call, "hidden", 3), wide(call.hx)
    reset, update = (given[0] + own[0]).sigmoid(), (given[1] + own[1]).sigmoid()
    new = (given[2] + reset * own[2]).tanh()
    return new + update * (state - new), torch.cat([reset, update, new, state, own[2]], 1)


@stand_in_for(aten._thnn_fused_gru_cell_backward)
def _gru_cell_backward(call: Call) -> Any:
    (reset, update, new, state, own), gradient = wide(call.workspace).chunk(5, 1), wide(call.grad_hy)
    of_new = gradient * (1 - update) * (1 - new**2)
    shared = of_new * own * reset * (1 - reset), gradient * (state - new) * update * (1 - update)
    of_given, of_own = torch.cat([*shared, of_new], 1), torch.cat([*shared, of_new * reset], 1)
    return of_given, of_own, gradient * update, of_given.sum(0), of_own.sum(0)
