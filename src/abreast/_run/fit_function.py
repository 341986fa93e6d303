"""`abreast.fit`."""

import weakref
from contextlib import ExitStack
from typing import TypeVar

from torch import nn

from abreast._base.simulated import Simulated
from abreast._base.words import tell
from abreast._fit.budget import Fit, fit_within
from abreast._fit.budget_watch import BudgetWatch
from abreast._fit.fitter import Fitter
from abreast._run.parallel.owners import members_of

Model = TypeVar("Model", bound=nn.Module)


class _Fitted:
    """The models that share a budget. The patches last for as long as any of them lives."""

    current: "_Fitted | None" = None

    def __init__(self, fit: Fit) -> None:
        self.members: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.fitter = Fitter(fit)
        self._watching = ExitStack()
        self.fitter.takes = self.members.__contains__
        self._models = 0
        self._patches = ExitStack()
        self._patches.enter_context(self.fitter.active(is_whole_script=False))
        self._patches.enter_context(self._watching)
        if Simulated.current is not None:
            Simulated.current.until_the_end.callback(self.close)

    def start_over(self, fit: Fit) -> None:
        self.fitter.start_over(fit)
        self._watching.close()
        if fit.memory is not None:
            self._watching.enter_context((watch := BudgetWatch(fit.memory, tell, is_whole_script=False)).active())
            self.fitter.after_inference = watch.check

    def add(self, model: nn.Module) -> None:
        self.members.update(each for each in members_of(model) if isinstance(each, nn.Module))
        self._models += 1
        weakref.finalize(model, self._remove)

    def _remove(self) -> None:
        self._models -= 1
        if not self._models:
            self.close()

    def close(self) -> None:
        self._patches.close()
        if _Fitted.current is self:
            _Fitted.current = None


def fit(model: Model, memory: int | str | None = None) -> Model:
    """Make a model's steps fit in `memory`, with the same answer, and return the model.

    `memory` is for each device, in bytes or as in "20GiB". The default is all that is free. Models that train together
    share the budget that was given last. The model is neither wrapped nor changed. If nothing is enough, its first step
    raises a RuntimeError that gives the least that would be. Under `abreast run --fit`, this does nothing.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fit takes an nn.Module, and was given a {type(model).__name__}.")
    wanted = fit_within(memory, "memory")
    fitted = _Fitted.current
    if fitted is None and Fitter.current is not None:
        return model
    if fitted is None:
        fitted = _Fitted.current = _Fitted(wanted)
    fitted.start_over(wanted)
    fitted.add(model)
    return model
