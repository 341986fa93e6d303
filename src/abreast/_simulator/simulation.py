"""Virtual GPUs need patches all over torch, which must start together and leave nothing behind."""

import functools
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from abreast import _torch
from abreast._base.errors import UsageError
from abreast._base.patching import around, patched, wrapped
from abreast._base.signals import handlers_between_operators
from abreast._base.simulated import Simulated
from abreast._base.trees import tensors_in
from abreast._simulator import autocast
from abreast._simulator.default_type import default_tensor_types
from abreast._simulator.generators import Generators
from abreast._simulator.kernel_choice import card_kernels
from abreast._simulator.machine import CPU, Machine
from abreast._simulator.methods import QUESTIONS, SPECIAL
from abreast._simulator.operator_placement import Operators
from abreast._simulator.runtime import cuda_answers
from abreast._simulator.storages import placed_storages
from abreast._simulator.streams.backward_thread import on_backward_thread
from abreast._simulator.torch_calls import Calls
from abreast._simulator.tracing import tracing_cards
from abreast._simulator.transfers import transfers
from abreast._torch import modes
from abreast._torch.backward_calls import around_backward
from abreast._torch.respelling import respelled

MOST_CARDS = 127  # a torch.device holds its index in one signed byte


@contextmanager
def simulate(n: int = 2, *, followers: bool = False) -> Iterator[None]:
    """Give the code inside, and the threads that it starts, `n` virtual CUDA devices.

    Values are real and computed on the CPU. Real cards are hidden meanwhile. Afterwards torch is as it was, and
    tensors that were on a virtual card are CPU tensors. With `followers`, `parallelize` and `DataParallel` start a
    process for each further card, as they do on real ones, which takes some seconds.
    """
    if type(n) is not int or not 1 <= n <= MOST_CARDS:
        raise UsageError(f"simulate({n!r}) needs a whole number of GPUs from 1 to {MOST_CARDS}.")
    with running(Machine(n, is_strict=True)):
        assert Simulated.current is not None
        Simulated.current.has_followers = followers
        yield


class _Simulation:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.generators = Generators(machine)
        self.calls = Calls(machine, QUESTIONS, SPECIAL)
        kernels = card_kernels(machine, self.generators.defaults, self.calls.in_callback)
        self.card_kernels = kernels if machine.chooses_card_kernels else {}
        self.operators = Operators(machine, self.generators, self.calls, self.card_kernels)

    @contextmanager
    def on_this_thread(self) -> Iterator[None]:
        with modes.autocast_key(), self.calls, modes.operator_mode(self.operators):
            yield

    @contextmanager
    def in_finalizers(self) -> Iterator[None]:
        """The collector may start within our handlers, where a finalizer would not see the cards."""
        collection = ExitStack()

        def on_collection(phase: str, _: object) -> None:
            if phase == "stop":
                collection.close()
            elif "call" in vars(self.machine.thread):  # or this thread has never used the cards
                collection.enter_context(patched(self.machine.thread, call=None))
                collection.enter_context(modes.back_in_modes(self.calls, self.operators))

        gc.callbacks.append(on_collection)
        try:
            yield
        finally:
            gc.callbacks.remove(on_collection)

    # On CUDA, each card's part of a backward pass runs in a thread where that card is the current one.

    def backward(self, call: Callable[[], Any]) -> Any:
        call = functools.partial(self.calls.in_callback, call)
        is_nested = _torch.backward_id() >= 0 or _torch.transforms_are_active()
        if self.machine.races is None or is_nested or not torch.autograd.is_multithreading_enabled():
            return call()
        return on_backward_thread(self.machine, call)

    def on_card_of(self, gradients: Sequence[Any], call: Callable[[], Any]) -> Any:
        places = map(self.machine.place_of, tensors_in(gradients))
        return self.machine.on_card(next((each for each in places if each != CPU), self.machine.thread.card), call)

    def saving_hook(self, hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Unpacking may recompute a part of forward."""
        card = self.machine.thread.card

        def run(saved: Any) -> Any:
            with _torch.with_function_modes():  # an operator that followers repeat is run without them
                return self.machine.on_card(card, lambda: self.calls.in_callback(lambda: hook(saved)))

        return run

    def refuse_to_fake(self, tensor: torch.Tensor) -> None:
        """C++ would take the fake for a real card's tensor, and abort the process."""
        if self.machine.place_of(tensor) != CPU and not self.machine.is_tracing:
            self.machine.cannot_simulate("A trace such as torch.export's", "move the model to the CPU first")

    def refuse_higher_order(self, stock: Any, op: object, /, *args: Any, **kwargs: Any) -> Any:
        if self.machine.is_tracing:
            return stock(op, *args, **kwargs)
        self.machine.cannot_simulate(str(op), "it is compiled for the card")

    def tracing(self, weight: torch.Tensor | None = None) -> AbstractContextManager[None]:
        return tracing_cards(self.machine, weight)

    def on_new_threads(self) -> AbstractContextManager[None]:
        stock = threading.Thread.start

        def start(thread: threading.Thread) -> None:
            own = vars(thread).get("run")
            body = thread.run

            def run() -> None:
                # Otherwise the thread would refer to itself, and keep its arguments until the collector runs.
                delattr(thread, "run") if own is None else setattr(thread, "run", own)
                with self.on_this_thread():
                    body()

            if thread.ident is None:
                vars(thread)["run"] = run
            stock(thread)

        return patched(threading.Thread, start=start)


@contextmanager
def running(machine: Machine) -> Iterator[Machine]:
    if Machine.current is not None:
        raise UsageError("virtual GPUs are already on, and simulations cannot be nested: leave the outer one first.")
    modes.finish_importing()
    simulation = _Simulation(machine)
    with ExitStack() as stack:
        stack.enter_context(handlers_between_operators())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(patched(Machine, current=machine))
        stack.enter_context(cuda_answers(machine, simulation.generators.defaults))
        stack.enter_context(default_tensor_types(simulation.calls))
        stack.enter_context(transfers())
        stack.enter_context(placed_storages(machine))
        stack.enter_context(autocast.autocasting(machine))
        stack.enter_context(respelled(simulation.card_kernels))
        stack.enter_context(modes.keeping_function_modes())
        stack.enter_context(around_backward(simulation.backward))
        stack.enter_context(modes.around_saving(simulation.saving_hook))
        stack.enter_context(modes.around_function_backward(simulation.on_card_of))
        stack.enter_context(modes.before_faking(simulation.refuse_to_fake))
        stack.enter_context(wrapped(_torch.HigherOrderOperator, __call__=around(simulation.refuse_higher_order)))
        stack.enter_context(simulation.on_new_threads())
        stack.enter_context(simulation.on_this_thread())
        stack.enter_context(simulation.in_finalizers())
        stack.enter_context(patched(machine, is_on=True))
        simulated = Simulated(machine, simulation.calls.in_callback, simulation.operators.pass_down, simulation.tracing)
        stack.enter_context(simulated.announced())
        yield machine
