"""State that is no tensor leaves no operator in a trace, but a remedy that runs forward again would change it again."""

import pickle
import random

import numpy as np

from abreast._tools.plan.tracing.module_names import Models


class PythonState:
    """The modules' numbers and lists, and the generators that checkpointing does not restore, at one moment."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._values = self._read()

    def _read(self) -> dict[str, object]:
        found: dict[str, object] = {"Python's random numbers": random.getstate()}
        found["NumPy's random numbers"] = pickle.dumps(np.random.get_state())
        for name, module in self._models:
            for key, value in vars(module).items():
                if isinstance(value, int | float | list):
                    found[f"{name}.{key}"] = len(value) if isinstance(value, list) else repr(value)
        return found

    def change(self) -> str | None:
        """The name of something that has changed since."""
        return next((name for name, value in self._read().items() if self._values.get(name, value) != value), None)
