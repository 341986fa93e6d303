"""Puts this package's patches in place, and keeps watch over a rank while its script runs."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from abreast._devices.ledger import ALWAYS, WHILE_BUSY, Field
from abreast._devices.ranks import Ranks
from abreast._frames import user_line
from abreast._patching import patched
from abreast._split.session import Session
from abreast._unison.calls import Calls
from abreast._unison.cards import own_card
from abreast._unison.clock import leads_clock
from abreast._unison.compiled import Compiled
from abreast._unison.disk import Disk
from abreast._unison.entropy import shared_entropy
from abreast._unison.files import Files
from abreast._unison.hashes import hashes_by_age
from abreast._unison.imports import patching_imports
from abreast._unison.libraries import library_patchers
from abreast._unison.loading import Loading
from abreast._unison.processes import Processes
from abreast._unison.signals import Signals
from abreast._unison.streams import Terminal, debugger_patches
from abreast._unison.web import Requests
from abreast._unison.weights import comparing_weights

_TICK_SECONDS = 0.025
_LOOKOUT_SECONDS = 0.25


@contextmanager
def in_unison(ranks: Ranks, session: Session, terminal: Terminal, *, has_card: bool) -> Iterator[None]:
    calls = Calls(ranks)
    disk = Disk(calls)
    files, compiled, signals = Files(disk), Compiled(disk), Signals(calls)
    loading = Loading(calls, session, terminal.heard, files.become_real)
    patchers = [*compiled.patchers(), *Requests(calls).patchers(), *library_patchers(calls), ("pdb", debugger_patches)]
    with ExitStack() as stack:
        for patch in (
            patched(Calls, current=calls),
            calls.watching_collections(),
            signals.installed(),
            _keeping_watch(calls, signals, loading),
            terminal.shared(calls),
            leads_clock(calls),
            shared_entropy(calls),
            hashes_by_age(calls),
            own_card(calls, is_real=has_card),
            patching_imports(patchers),
            compiled.saving_once(),
            Processes(calls).installed(),
            loading.installed(signals.at_point),
            files.installed(),
        ):
            stack.enter_context(patch)
        if ranks.count > 1:
            stack.enter_context(comparing_weights(ranks))
        calls.barrier("start")  # from the script's first line, every rank can take a signal
        yield


@contextmanager
def _keeping_watch(calls: Calls, signals: Signals, loading: Loading) -> Iterator[None]:
    ranks, stop = calls.ranks, threading.Event()

    def watch() -> None:
        while not stop.wait(_TICK_SECONDS):
            ranks.decisions.pump()
            signals.tend()

    def look_out() -> None:
        """Takes no lock: a handler or a finalizer can hang while the main thread holds one that `watch` needs."""
        while not stop.wait(_LOOKOUT_SECONDS):
            line = user_line()
            ranks.ledger.seen_at(ranks.rank, f"{line.file}:{line.number}")
            is_apart = calls.is_lead and ranks.decisions.lead_has_own_work
            is_free = calls.is_at_length or line == loading.awaits_worker_at or is_apart
            ranks.ledger.put(ranks.rank, Field.EXCUSED, ALWAYS if is_free else WHILE_BUSY * ranks.is_alone)
            signals.nudge_if_called_off()

    for target in (watch, look_out):
        threading.Thread(target=target, name="abreast", daemon=True).start()
    try:
        yield
    finally:
        stop.set()
