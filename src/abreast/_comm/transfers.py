"""Collectives that run beside the operators. Each is started early, and waited for only once its result is needed.

All can be started and waited for any number of times, so an interrupt loses nothing.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from abreast._base.dtypes import summed_as
from abreast._comm import instructions as code
from abreast._comm.groups import Groups, Start, share_length
from abreast._comm.instructions import Remote
from abreast._comm.recording import fits_reply
from abreast._comm.stream import Exchange, Stream


class Transfer:
    """Every device contributes a flat tensor. Calling it gives the lead's result, and `remote` is the followers'."""

    def __init__(
        self, stream: Stream, groups: Groups, instruction: tuple[Any, ...], start: Start | None, result: Tensor
    ) -> None:
        kind, source, length, *options = instruction
        self.remote, self.is_everywhere = stream.remote(), True
        self._stream, self._groups, self._result = stream, groups, result
        described = source, self.remote, length, str(result.dtype)[6:], result.device.type, *options
        self._exchange = Exchange(stream, kind, *described, start=start, is_on_streams=groups.is_on_streams(result))

    def start(self) -> Self:
        self._exchange.start()
        return self

    def check(self) -> None:
        """Raise now what calling it would for a follower's error. It waits for their hosts, and for no card."""
        self._exchange.payloads()

    def __call__(self) -> Tensor:
        self.start()
        if self.is_everywhere:
            self._stream.put(code.AWAIT, self.remote.number)
        self._exchange.wait()
        return self._result


class Joining(Transfer):
    """Of everyone's share, each padded to one length."""

    def __init__(self, stream: Stream, groups: Groups, share: Tensor, remote: Remote | None, longest: int) -> None:
        super().__init__(stream, groups, (code.JOIN_SHARES, remote, longest), *groups.join_shares(share, longest))


class Sharing(Transfer):
    """Of a sum. Each device gets rows that `own_share` adds up, and the terms stay as they are."""

    def __init__(self, stream: Stream, groups: Groups, term: Tensor, remote: Remote | None) -> None:
        super().__init__(stream, groups, (code.SHARE_SUM, remote, len(term)), *groups.share_sum(term))


class Swapping(Transfer):
    """Each device sends each other device a stretch of its own length."""

    def __init__(self, stream: Stream, groups: Groups, sent: Tensor, remote: Remote | None, lengths: Any) -> None:
        super().__init__(stream, groups, (code.SWAP, remote, lengths), *groups.swap(sent, lengths))


def own_share(device: int, rows: Tensor, length: int, dtype: torch.dtype) -> list[Tensor]:
    total = rows[0] if len(rows) == 1 else rows.sum(0, dtype=summed_as(rows.dtype))
    return [total[: max(length - device * len(total), 0)].to(dtype)]


class Sum(Transfer):
    """In place. Small CPU tensors come with the answers, and end at the lead."""

    def __init__(self, stream: Stream, groups: Groups, term: Tensor, remote: Remote | None, everywhere: bool) -> None:
        self._is_small = term.is_meta or (term.is_cpu and fits_reply(term.nbytes))
        start = None if self._is_small else groups.sum(term, everywhere=everywhere)
        super().__init__(stream, groups, (code.SUM, remote, len(term), everywhere), start, term)
        self.is_everywhere = everywhere and not self._is_small

    def __call__(self) -> Tensor:
        if not self._is_small:
            return self._groups.zeros_if_aborted(super().__call__())
        total, payloads = self._result, self._exchange.wait()
        for payload in () if total.is_meta else payloads:
            total = total + tensor_of(payload, total.dtype)
        return total


class NarrowSum:
    """Of half-precision terms. They travel as they are, and each device adds up one share of them in float32."""

    is_everywhere = True

    def __init__(
        self, stream: Stream, groups: Groups, term: Tensor, remote: Remote | None, make: Callable[..., Remote]
    ) -> None:
        self._stream, self._groups, self._make = stream, groups, make
        self._length, self._dtype = len(term), term.dtype
        self._stage: Transfer = Sharing(stream, groups, term, remote)

    @property
    def remote(self) -> Remote:
        return self._stage.remote

    def start(self) -> None:
        self._stage.start()

    def go_on(self) -> None:
        """Wait for the first half, and start the second."""
        if type(stage := self._stage) is Sharing:
            (share,) = own_share(0, stage(), self._length, self._dtype)
            remote = self._make(own_share, stage.remote, self._length, self._dtype)
            longest = share_length(self._length, 1 + len(self._stream.devices))
            self._stage = Joining(self._stream, self._groups, share, remote, longest)
        self._stage.start()

    def __call__(self) -> Tensor:
        """It may be longer than the terms were."""
        self.go_on()
        return self._groups.zeros_if_aborted(self._stage())


def tensor_of(payload: bytearray, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(payload, dtype=dtype) if payload else torch.empty(0, dtype=dtype, device="cpu")
