"""`abreast run --one-process`: the script's own process drives every card, with no followers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from abreast._base.errors import UsageError
from abreast._base.patching import patched
from abreast._base.replay_choice import When
from abreast._comm.cards import Cards
from abreast._comm.devices import Devices
from abreast._comm.one_process import OneProcess
from abreast._fit.budget import Fit
from abreast._fit.fitter import fitting
from abreast._replay.replay import replaying_all
from abreast._run.one_device_view import hidden_launcher, one_card
from abreast._run.parallel.data_parallel import transparent_data_parallel
from abreast._split.session import Session
from abreast._split.traced_as_plain import traced_as_plain
from abreast._torch.capturing import eagerly

_PARTS_WITHOUT_CARDS = 2


@contextmanager
def driving_every_card(
    n: int | None, *, simulate: bool, same_dropout: bool, fit: Fit | None, replay: When = "never"
) -> Iterator[Session]:
    with ExitStack() as stack:
        if simulate:
            from abreast._simulator.simulation import simulate as virtual_cards

            stack.enter_context(virtual_cards(n or _PARTS_WITHOUT_CARDS))
        session = Session(_devices(n), same_dropout=same_dropout)
        for context in (hidden_launcher(), transparent_data_parallel(), one_card()):
            stack.enter_context(context)
        if session.devices.count == 1:
            stack.enter_context(patched(Session, current=session))
        else:
            # Compiled kernels would read a split tensor's memory directly.
            stack.enter_context(eagerly())
            stack.enter_context(traced_as_plain())
            stack.enter_context(session.active())
        stack.enter_context(fitting(fit))
        stack.enter_context(replaying_all(session, replay if fit is None else "never"))
        yield session


def _devices(wanted: int | None) -> Devices:
    count = torch.cuda.device_count()
    if not count:
        return OneProcess(wanted or _PARTS_WITHOUT_CARDS)
    if wanted is not None and wanted > count:
        raise UsageError(
            f"-n {wanted} needs {wanted} GPUs and only {count} can be seen: use -n {count}, "
            "or add --simulate to try the script on virtual ones."
        )
    return Cards(range(wanted or count))
