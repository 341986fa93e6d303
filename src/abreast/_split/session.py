"""One stretch of a program during which work is split over a set of devices."""

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import abreast._split.dispatch  # noqa: F401 (it gives split tensors their operators)
from abreast import _torch
from abreast._base.patching import around, patched, wrapped
from abreast._base.signals import handlers_between_operators
from abreast._comm.capture import Capture
from abreast._comm.copies import keeping_copies
from abreast._comm.devices import Devices
from abreast._split.axis_choice import AxisChoices
from abreast._split.counting import range_handlers
from abreast._split.cuda_graphs import whole_in_cuda_graphs
from abreast._split.cuda_streams import SideStreams
from abreast._split.cut_inputs import forget_originals, update_copies
from abreast._split.entry import allow_unpacked_weights, handlers
from abreast._split.gradients import Gradients
from abreast._split.kernels.installation import kernels_by_rules
from abreast._split.means import MEANS, mean_handlers
from abreast._split.native import whole_for_native_code
from abreast._split.plans.ragged import ragged_handlers
from abreast._split.plans.samples.rearranging import circular_padding
from abreast._split.repeats import repeating
from abreast._split.shortcuts import asking_before_writing, passing_entries
from abreast._split.stepped_weights import SteppedWeights
from abreast._split.storage import Storage
from abreast._split.tally import Tally
from abreast._split.wrapper import as_subclass, data_property
from abreast._torch import redispatching
from abreast._torch.backward_calls import around_backward, on_behalf_of
from abreast._torch.functions import around_apply

if TYPE_CHECKING:
    from abreast._split.batches import Batches
    from abreast._split.shard.share_storage import Shards


class _ThreadState(threading.local):
    ran_all_rows = False  # whether every device has run all rows of the call that this thread is handling
    recurrent_weights: Sequence[Tensor] = ()  # of the layer that this thread is running, before autocast
    attention_mask: Tensor | None = None  # of the attention that this thread is running, as the script gave it


class Session:
    current: ClassVar["Session | None"] = None

    def __init__(self, devices: Devices, *, same_dropout: bool = False) -> None:
        self.devices = devices
        self.same_dropout = same_dropout  # each device then draws whole masks, and never seeks to its rows
        self.seekable_kernels: dict[Hashable, bool] = {}
        self.thread = _ThreadState()
        self.has_expandable_segments = False
        self.process = os.getpid()
        self.tally = Tally()
        self.sites = AxisChoices()
        self.remote_storages: set[weakref.ref[Storage]] = set()
        self.batches: Batches | None = None  # those that a loader's workers have handed to the followers
        self.replay: object = None  # what `_replay` keeps for it
        self.shards: Shards | None = None  # set while weights are sharded
        self.side_streams = SideStreams()
        self.gradients = Gradients(devices, self._review_axes)
        self._stepped = SteppedWeights(devices.followers) if devices.followers else None

    def note_remote(self, storage: Storage) -> None:
        # A WeakSet's callback is written in Python, and so could swallow a Ctrl-C.
        self.remote_storages.add(weakref.ref(storage, self.remote_storages.discard))

    def with_followers(self) -> list[Storage]:
        """The storages of which some parts are not in this process."""
        return [storage for reference in self.remote_storages.copy() if (storage := reference()) is not None]

    @contextmanager
    def active(self) -> Iterator["Session"]:
        """Cut whole inputs where they meet a weight. Tensors that were split stay usable afterwards."""
        entries = handlers(lambda weight, args: self)
        with (
            patched(Session, current=self),
            register_optimizer_step_post_hook(self.after_step),
            cutting(entries, copies_wholes=self.devices.copies_wholes),
            self.at_full_speed(entries),
        ):
            yield self

    @contextmanager
    def at_full_speed(self, entries: Iterable[Any]) -> Iterator[None]:
        """Within `cutting`, and for one session at a time."""
        with (
            register_optimizer_step_pre_hook(self._before_step),
            around_apply(self._applying),
            passing_entries(self.devices, [*entries, *(MEANS if self.devices.copies_wholes else ())]),
            repeating(self.devices.followers) if self.devices.followers else nullcontext(),
            wrapped(torch, save=around(self._save)) if self.devices.followers else nullcontext(),
        ):
            yield

    def _applying(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.tally.applying(*args, **kwargs)  # which may have been replaced

    def _save(self, stock: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Keep a spoiled model from replacing a sound checkpoint."""
        if (followers := self.devices.followers) is not None and followers.are_reachable and followers.stream.card:
            with suppress(RuntimeError):  # the card itself has failed, and the script may be saving something else
                torch.cuda.current_stream().synchronize()  # as saving would, during which a follower may be lost
            if followers.stream.has_spoiled_weights:
                followers.stream.keep_watch()  # which raises
        stock(*args, **kwargs)

    def _review_axes(self) -> None:
        self.sites.review(self.tally.split_work)

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if Capture.is_under_way:
            return
        self.gradients.passes.before_step(optimizer)
        if self._stepped is not None:
            self._stepped.before_step(optimizer)

    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        if Capture.is_under_way:
            return
        self._review_axes()
        if self._stepped is not None:
            self._stepped.after_step(optimizer, self.gradients.passes.arrivals)
        else:
            self.devices.forget_copies(weight for group in optimizer.param_groups for weight in group["params"])


def _backward(run: Callable[[], Any]) -> Any:
    update_copies()
    return on_behalf_of(threading.get_ident(), run)


@contextmanager
def cutting(entries: Mapping[Any, Callable[..., Any]], *, copies_wholes: bool) -> Iterator[None]:
    """Install the handlers that cut inputs, and every patch that split tensors need.

    `copies_wholes` says that the other devices must be sent any whole tensor that they read.
    """
    allow_unpacked_weights()
    with (
        wrapped(Tensor, data=lambda stock: data_property, as_subclass=lambda stock: as_subclass),
        handlers_between_operators(),
        whole_for_native_code(),
        redispatching.handling(_torch.ENTRY_KEY_NAME, entries),
        _torch.intercepting(
            {
                **circular_padding(),
                **ragged_handlers(),
                **(mean_handlers() | range_handlers() if copies_wholes else {}),
            }
        ),
        keeping_copies() if copies_wholes else nullcontext(),
        asking_before_writing() if copies_wholes else nullcontext(),
        kernels_by_rules(),
        whole_in_cuda_graphs(),
        _torch.checking_one_hot(),
        around_backward(_backward),
        ExitStack() as stack,
    ):
        stack.callback(forget_originals)
        yield
