"""One forward pass, of a replica or of one device, as the observer of the virtual GPUs sees it."""

import threading
from collections.abc import Callable, Hashable, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._base.frames import in_users_code
from abreast._base.trees import tensors_in
from abreast._simulator.operator_placement import facts_of
from abreast._tools.check.replay.closeness import TOLERANCES
from abreast._tools.check.replay.cross_row_operators import Mixers, Record, outline, results_of
from abreast._tools.check.replay.replica_trace import ReplicaTrace
from abreast._tools.check.replay.source_spots import Spot, frames, module_of, user_spot
from abreast._torch import modes

if TYPE_CHECKING:
    from abreast._tools.check.replay.trial import Trial

_BORN = "_born_in"


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", None) or str(func)
    return str(getattr(func.__self__, "__name__", name)) if name == "__get__" else name


class Pass:
    def __init__(self, trial: "Trial", replica: int | None, card: int) -> None:
        self.trial = trial
        self.replica = replica
        self.card = card
        self.depth = 0  # frames beneath the model's own, set when it is called
        self.calls = 0
        self.is_in_call = False
        self.records: dict[Hashable, list[Record]] = {}
        self.mixers: Mixers | None = None
        self.hooks_tensors: Spot | None = None
        self.detaches: Spot | None = None
        self.error: BaseException | None = None
        self.trace: ReplicaTrace | None = None
        self.token = object()  # tensors keep this, and must not keep the whole pass alive
        self._forward: FrameType | None = None
        self._name = ""
        self._drew = False

    @property
    def returned_at(self) -> Spot | None:
        """A frame that has ended still knows its last instruction."""
        return None if self._forward is None else Spot.of(self._forward)

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], perform: Callable[..., Any]) -> Any:
        if self.is_in_call:  # from a hook
            return perform(func, args, kwargs)
        if self.trace is not None:
            self.trace.before_call()
        self.calls += 1
        self._name, self._drew = name_of(func), False
        if self._name == "__set__" and func.__self__.__name__ == "data":
            if id(args[0]) in self.trial.call.weights:
                self.trial.call.snapshot.before_rebinding(args[0], user_spot() or self.trial.call.spot)
            elif self.trace is not None:
                self.trace.watcher.note_rebinding(args[0])
        if self._name == "register_hook":
            self.hooks_tensors = user_spot()
        # A tensor that has no gradient may also have been made under `no_grad`.
        stops_gradient = self._name in ("detach", "data") or not torch.is_grad_enabled()
        if self.detaches is None and stops_gradient and any(each.requires_grad for each in tensors_in(args)):
            self.detaches = user_spot()
        if self.replica is None and self._forward is None:
            own = [each for each in frames() if in_users_code(each) and module_of(each) is self.trial.call.model]
            self._forward = own[-1] if own else None
        self.is_in_call = True
        try:
            if not self.trial.is_traced:
                return perform(func, args, kwargs)
            return self._traced(func, args, kwargs, perform)
        finally:
            self.is_in_call = False

    def _traced(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], perform: Callable[..., Any]) -> Any:
        stack, name = list(frames()), self._name
        key = tuple((frame.f_code, frame.f_lasti) for frame in stack[: len(stack) - self.depth])
        if self.mixers is not None:
            spot = next((Spot.of(frame) for frame in stack[: len(key)] if in_users_code(frame)), None)
            return self.mixers.call(key, name, spot, (tuple(args), kwargs), lambda *both: perform(func, *both))
        arguments = outline((tuple(args), kwargs))
        result = perform(func, args, kwargs)
        shapes = [tuple(each.shape) for each in results_of(name, args, result)]
        self.records.setdefault(key, []).append(Record(arguments, shapes, self._drew))
        return result

    def operator(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        facts, trial = facts_of(op), self.trial
        for tensor in _written_by(op, args, kwargs) if facts.is_mutable else ():
            if getattr(modes.storage_of(tensor), _BORN, None) is not trial.token:
                # Batch norm's running statistics are a part of its own finding.
                spot = None if "batch_norm" in self._name else user_spot() or trial.call.spot
                trial.call.snapshot.before_write(tensor, spot)
                if self.trace is not None:
                    self.trace.watcher.note_tensor(tensor)
        if facts.is_random:
            before = trial.draws.count
            result = trial.draws.draw(self.replica, self._name, op, run)
            self._drew |= trial.draws.count > before
        else:
            result = run()
        for tensor in claim(op, result, trial.token):
            trial.tolerance = max(trial.tolerance, TOLERANCES.get(tensor.dtype.to_real(), 0))
            if tensor.dtype in (torch.float16, torch.bfloat16) and op is torch.ops.aten._to_copy.default:
                trial.halves[self.replica is None].add(tensor.dtype)
        return result


def _written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    return tensors_in(
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(_torch.schema(op).arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )


def claim(op: Any, result: Any, token: object) -> list[Tensor]:
    """The tensors that an operator has made, marked as a trial's own, so that writes to them are not undone."""
    made = [] if facts_of(op).is_mutable else tensors_in([result])
    for storage in map(modes.storage_of, made):
        if storage is not None:
            setattr(storage, _BORN, token)
    return made


class Current(threading.local):
    forward: Pass | None = None
    is_checking = False  # this thread is running the check's own code, or a pass for it
    token: object = None  # of the trial whose shards and replicas this thread is making
    is_inside = False  # of a wrapper that runs unchecked
