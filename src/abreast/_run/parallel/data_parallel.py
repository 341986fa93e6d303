"""A DataParallel that only passes things on: the tensors are split, so the model is called once and never copied.

Under `abreast run`, `nn.DataParallel` is given the same methods in place, so subclasses, `isinstance` and pickles keep
working.
"""

import copy
import copyreg
import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._base import frames
from abreast._base.containers import mapped, moved
from abreast._base.frames import user_line
from abreast._base.patching import patched, wrapped
from abreast._base.replay_choice import When, checked_when
from abreast._run.parallel.module_prefix import load_any_prefix
from abreast._run.parallel.one_loss import Notice, watched
from abreast._run.parallel.spreading import Spreading, splits_everything
from abreast._split.session import Session
from abreast._torch.replicas import around_packing

Model = TypeVar("Model", bound=nn.Module)

_STOCK_ATTRIBUTES = {"module", "dim", "device_ids", "output_device", "src_device_obj"}
_WHEN = "_abreast_replay"  # the attribute that holds `replay=`, which must hide none of the model's
_STEPS = ("forward", "scatter", "replicate", "parallel_apply", "gather")
_HOMES_OF_FUNCTION = (nn.parallel, sys.modules[nn.DataParallel.__module__])
_warned: dict[Any, Any] = {}
_notices = WeakIdKeyDictionary()  # for each wrapped model


class DataParallel(nn.DataParallel[Model]):
    """A drop-in for `nn.DataParallel` that gives one device's answer.

    Attributes and methods are read from and set on `.module`, and the work of all its methods is split over
    `device_ids`. It saves the keys that stock saves, and loads them with or without `module.`. `replay` is that of
    `parallelize`.
    """

    # These methods also serve as `nn.DataParallel`'s own, so they use neither `super()` nor a name that stock lacks.

    def __init__(
        self,
        module: Model,
        device_ids: Sequence[int | torch.device] | None = None,
        output_device: int | torch.device | None = None,
        dim: int = 0,
        *,
        replay: When = "auto",
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"DataParallel takes an nn.Module, and was given a {type(module).__name__}.")
        if type(self) is type(module) is DataParallel:  # a notebook's cell was run again
            module = module.module
        nn.Module.__init__(self)
        self.module, self.dim, self.device_ids = module, dim, []
        if checked_when(replay) != "auto":
            vars(self)[_WHEN] = replay
        if not torch.cuda.is_available():
            return
        if splits_everything():  # the command has chosen the cards, and the script sees one
            home = _card_of(module)
            self.device_ids = [0 if home is None else home.index]
            output_device = output_device if _can_reach(output_device, Session.current) else None
        else:
            self.device_ids = _checked_cards(device_ids)
        self.output_device = self.device_ids[0] if output_device is None else _torch.card_index(output_device)
        self.src_device_obj = torch.device("cuda", self.device_ids[0])
        if len(self.device_ids) == 1:  # as stock does
            module.to(self.src_device_obj)
        _session(self)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        session = _session(self)
        if self.device_ids:  # a subclass may unpack its batch here
            rows, keywords = self.scatter(inputs, kwargs, self.device_ids)
            if len(rows) > 1:
                replicas = self.replicate(self.module, self.device_ids[: len(rows)])
                return self.gather(self.parallel_apply(replicas, rows, keywords), self.output_device)
            inputs, kwargs = (rows[0], keywords[0]) if rows else ((), {})
        if session is None:
            return self.module(*inputs, **kwargs)
        session.sites.likeliest = vars(self).get("dim") or None  # stock sets none where there is no card
        try:
            output = self.module(*inputs, **kwargs)
        finally:
            session.sites.likeliest = None
        output = _watching_losses(self, session, output, (inputs, kwargs))
        goes_elsewhere = bool(self.device_ids) and self.output_device != self.device_ids[0]
        if len(self.device_ids) > 1 or (goes_elsewhere and _can_reach(self.output_device, session)):
            return self.gather([output], self.output_device)
        return output

    # Stock's four steps, for a subclass that spells them out. It finds a single replica: the model itself.

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Any) -> Any:
        inputs, kwargs = moved((tuple(inputs or ()), kwargs or {}), _card_of(self.module))
        return (inputs,), (kwargs,)

    def replicate(self, module: Model, device_ids: Any) -> list[Model]:
        return [module] * len(device_ids)

    def parallel_apply(self, replicas: Sequence[Model], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        if len(inputs) == 1:
            _session(self)
            row = inputs[0] if isinstance(inputs[0], list | tuple) else (inputs[0],)
            return [replicas[0](*row, **(kwargs[0] if kwargs else {}))]
        line = user_line()
        message = (
            f"{type(self).__name__} cuts the batch itself, so it runs on replicas and gets stock DataParallel's "
            "numbers. For one device's, leave the cutting to DataParallel.scatter."
        )
        warnings.warn_explicit(message, UserWarning, line.file, line.number, registry=_warned)
        cards = self.device_ids[: len(inputs)]
        replicas = nn.parallel.replicate(replicas[0], cards, not torch.is_grad_enabled())
        return nn.parallel.parallel_apply(replicas, inputs, kwargs, cards)

    def gather(self, outputs: Any, output_device: Any) -> Any:
        if len(outputs) != 1:
            return nn.parallel.gather(outputs, output_device, self.dim)
        if not self.device_ids or output_device == self.device_ids[0]:  # the default means beside the model
            return outputs[0]
        return moved(outputs[0], "cpu" if output_device == -1 else torch.device(output_device))

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            if name == "module" or name.startswith("__"):  # `deepcopy` asks for those on an empty object
                raise
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        caller = sys._getframe(1)
        # What a subclass sets in its constructor is its own, and may share a name with something of the model's.
        if _is_own(self, name) or (caller.f_code.co_name == "__init__" and caller.f_locals.get("self") is self):
            nn.Module.__setattr__(self, name, value)
        else:
            setattr(self.module, name, value)

    def __delattr__(self, name: str) -> None:
        if _is_own(self, name):
            nn.Module.__delattr__(self, name)
        else:
            delattr(self.module, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file names stock's class, so that it loads where abreast is not installed."""
        kind = nn.DataParallel if type(self) is DataParallel else type(self)
        return copyreg._reconstructor, (kind, object, None), self.__getstate__()  # type: ignore[attr-defined]

    def __copy__(self) -> Any:
        return _restored(object.__new__(type(self)), self.__getstate__())

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        return _restored(twin, copy.deepcopy(self.__getstate__(), memo))


def _restored(wrapper: nn.Module, state: Any) -> nn.Module:
    wrapper.__setstate__(state)
    return wrapper


def _is_own(wrapper: nn.Module, name: str) -> bool:
    is_held = name in _STOCK_ATTRIBUTES or name in vars(wrapper) or hasattr(type(wrapper), name)
    return is_held or not hasattr(wrapper, "module") or _torch.is_registered(wrapper, name)


def _checked_cards(device_ids: Sequence[Any] | None) -> list[int]:
    count = torch.cuda.device_count()
    indices = [_torch.card_index(each) for each in (range(count) if device_ids is None else device_ids)]
    if not indices or len(set(indices)) < len(indices) or not all(0 <= index < count for index in indices):
        raise ValueError(f"device_ids={indices} must name one or more different GPUs among these: {[*range(count)]}.")
    return indices


def _can_reach(output_device: Any, session: Session | None) -> bool:
    return (
        output_device is not None and session is not None and session.devices.has_card(_torch.card_index(output_device))
    )


def _session(wrapper: nn.DataParallel[Any]) -> Session | None:
    """The session that splits the wrapped model's work from now on, if there are devices to split it over."""
    if splits_everything():
        return Session.current if Session.current is not None and Session.current.devices.count > 1 else None
    if len(wrapper.device_ids) < 2 or not torch.cuda.is_available():
        return None
    return started_spreading().add(wrapper.module, wrapper.device_ids, vars(wrapper).get(_WHEN, "auto"))


def _card_of(module: nn.Module) -> torch.device | None:
    first = next(chain(module.parameters(), module.buffers()), None)
    return first.device if first is not None and first.is_cuda else None


def _watching_losses(wrapper: nn.DataParallel[Any], session: Session, output: Any, given: Any) -> Any:
    notice = _notices.get(wrapper.module) or _notices.setdefault(wrapper.module, Notice(session.devices.count))

    def watch(tensor: Tensor) -> Any:
        if tensor.dim() > 1:
            return tensor
        if tensor.dim() == 1:  # `loss.unsqueeze(0)` is usual, but so is one number for each example of a batch of one
            first = next((each for each in _torch.tree_leaves(given) if isinstance(each, Tensor)), None)
            if first is None or first.is_nested or first.shape[vars(wrapper).get("dim", 0) :][:1] == (1,):
                return tensor
        return watched(tensor, notice)

    return mapped(output, watch)


setattr(DataParallel, _torch.load_own_state.__name__, load_any_prefix)


def data_parallel(
    module: nn.Module,
    inputs: Any,
    device_ids: Sequence[int | torch.device] | None = None,
    output_device: int | torch.device | None = None,
    dim: int = 0,
    module_kwargs: Any = None,
) -> Any:
    """Stands in for `nn.parallel.data_parallel`."""
    if not isinstance(inputs, tuple):
        inputs = () if inputs is None else (inputs,)
    return DataParallel(module, device_ids, output_device, dim)(*inputs, **module_kwargs or {})


def _with_lengths_on_cpu(stock: Callable[..., Any]) -> Callable[..., Any]:
    """The wrapper moves every argument to the card, as stock does. Packing is the one function that refuses that."""

    def pack(padded: Tensor, lengths: Tensor, *args: Any) -> Any:
        is_wrapped = any(frame.f_code is DataParallel.forward.__code__ for frame in frames.stack())
        return stock(padded, lengths.cpu() if is_wrapped else lengths, *args)

    return pack


@contextmanager
def transparent_data_parallel() -> Iterator[None]:
    names = (*_STEPS, "__init__", "__getattr__", "__setattr__", "__delattr__", _torch.load_own_state.__name__)
    with ExitStack() as stack:
        stack.enter_context(patched(nn.DataParallel, **{name: vars(DataParallel)[name] for name in names}))
        stack.enter_context(around_packing(_with_lengths_on_cpu))
        for home in _HOMES_OF_FUNCTION:
            stack.enter_context(patched(home, data_parallel=data_parallel))
        yield


def started_spreading() -> Spreading:
    if (spreading := Spreading.of_these_cards()) is None:
        spreading = Spreading.start()
        spreading.patches.enter_context(_never_replicating(spreading))
    return spreading


@contextmanager
def _never_replicating(spreading: Spreading) -> Iterator[None]:
    """A spread model may be handed to stock DataParallel, or call it on its own layers. Other models keep stock's."""

    def either(ours: Any, model_of: Callable[[Any], nn.Module], stock: Any) -> Any:
        @functools.wraps(stock)
        def call(*args: Any, **kwargs: Any) -> Any:
            is_spread = bool(args) and (isinstance(args[0], DataParallel) or spreading.has(model_of(args[0])))
            return (ours if is_spread else stock)(*args, **kwargs)

        return call

    steps = {name: functools.partial(either, vars(DataParallel)[name], lambda each: each.module) for name in _STEPS}
    function = functools.partial(either, data_parallel, lambda module: module)
    with ExitStack() as stack:
        stack.enter_context(wrapped(nn.DataParallel, **steps))
        stack.enter_context(around_packing(_with_lengths_on_cpu))
        for home in _HOMES_OF_FUNCTION:
            stack.enter_context(wrapped(home, data_parallel=function))
        yield
