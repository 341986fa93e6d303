"""A write to what replicas share is reported at its line if it can change a result, and otherwise not."""

import sys
import textwrap

import pytest
from diagnosis import assert_findings_are_as_marked, diagnose

SCRIPT = """
import argparse, contextlib, functools, logging, random, threading, time, types, warnings
import numpy as np

GAIN, TABLE, LOCK, LOCAL, NOISE = 1, dict(), threading.Lock(), threading.local(), np.random.default_rng(0)
{before}

class Slotted:
    __slots__ = ("gain",)
    def __init__(self):
        self.gain = 1

class Model(Net):
    gain = 1

    def __init__(self):
        super().__init__()
        self.state, self.options = types.SimpleNamespace(gain=1), argparse.Namespace(gain=1)
        self.stack, self.cache, self.modes, self.slotted = [], dict(), set(), Slotted()
        self.factor, self.array = torch.ones(()), np.ones(1)

    def forward(self, x):
{forward}

model = wrap(Model())
for _ in range(2):
    model(torch.randn(6, 4).cuda()).sum().backward()
"""


def script(forward, before=""):
    return SCRIPT.format(forward=textwrap.indent(textwrap.dedent(forward), " " * 8), before=textwrap.dedent(before))


def doubled_for_a_while(variable, first_line=""):
    return f"""
        {first_line}
        old = {variable}
        {variable} = 2  # shared_state
        y = self.layer(x) * {variable}
        {variable} = old
        return y
    """


RACES = {
    "hook that is added and removed": script("""
        handle = self.layer.register_forward_pre_hook(lambda layer, args: args[0] * 2)  # shared_state
        y = self.layer(x)
        handle.remove()
        return y
    """),
    "hook that keeps an output in a local dict": script("""
        kept = {}
        with self.layer.register_forward_hook(lambda layer, args, y: kept.update(y=y)):  # shared_state
            self.layer(x)
        return kept["y"]
    """),
    "hook that changes only gradients": script("""
        with self.layer.register_forward_hook(lambda layer, args, y: 2 * y - y.detach()):  # shared_state
            return self.layer(x)
    """),
    "attribute of a plain object": script(doubled_for_a_while("self.state.gain")),
    "attribute of a library's object": script(doubled_for_a_while("self.options.gain")),
    "slot": script(doubled_for_a_while("self.slotted.gain")),
    "class attribute": script(doubled_for_a_while("type(self).gain")),
    "global": script(doubled_for_a_while("GAIN", "global GAIN")),
    "array": script(doubled_for_a_while("self.array[0]")),
    "closure variable, set by a context manager": script(
        """
        with doubling():
            return self.layer(x) * gain_now()
        """,
        """
        def switch(gain=1):
            @contextlib.contextmanager
            def doubling():
                nonlocal gain
                gain = 2  # shared_state
                yield
                gain = 1
            return doubling, lambda: gain
        doubling, gain_now = switch()
        """,
    ),
    "class attribute that only a helper's methods name": script(
        """
        with Doubling():
            return self.layer(x) * Doubling.current()
        """,
        """
        class Settings:
            gain = 1
        class Doubling:
            current = staticmethod(lambda: Settings.gain)
            def __enter__(self):
                Settings.gain = 2  # shared_state
            def __exit__(self, *error):
                Settings.gain = 1
        """,
    ),
    "push and pop": script("""
        self.stack.append(x)  # shared_state
        y = self.layer(x)
        return y + self.stack.pop()
    """),
    "member of a set": script("""
        self.modes.add("double")  # shared_state
        y = self.layer(x) * (1 + len(self.modes))
        self.modes.discard("double")
        return y
    """),
    "tensor written in place": script("""
        self.factor.mul_(2)  # shared_state
        y = self.layer(x) * self.factor.item()
        self.factor.div_(2)
        return y
    """),
    "tensor's data": script("""
        old = self.factor.data
        self.factor.data = old * 2  # shared_state
        y = self.layer(x) * self.factor.item()
        self.factor.data = old
        return y
    """),
    "scratch tensor": script("""
        self.factor.fill_(len(x))  # shared_state
        y = self.layer(x) * self.factor.item() / len(x)
        self.factor.add_(len(x))
        return y
    """),
    "hook for all modules": script("""
        with nn.modules.module.register_module_forward_hook(lambda layer, args, y: y * 2):  # shared_state
            return self.layer(x)
    """),
    "library's function": script("""
        stock = F.linear
        F.linear = lambda *args: stock(*args) * 2  # shared_state
        y = self.layer(x)
        F.linear = stock
        return y
    """),
    "library's class": script("""
        stock = nn.Linear.forward
        nn.Linear.forward = lambda *args: stock(*args) * 2  # shared_state
        y = self.layer(x)
        nn.Linear.forward = stock
        return y
    """),
    "default dtype": script("""
        torch.set_default_dtype(torch.float64)  # shared_state
        size = torch.ones(1).element_size()
        torch.set_default_dtype(torch.float32)
        return self.layer(x) * size
    """),
    "value that is left behind": script("""
        self.state.hidden = self.layer(x)  # shared_state
        return self.state.hidden.relu()
    """),
    "counter of the class": script("""
        Model.gain += 1  # shared_state
        return self.layer(x)
    """),
    "cache that forgets the card": script("""
        if 4 not in self.cache:
            self.cache[4] = torch.arange(4, device=x.device)  # shared_state
        return self.layer(x) + self.cache[4]
    """),
    "two races among harmless writes": script("""
        self.stack.append("forward")
        self.state.gain = 2  # shared_state
        TABLE.setdefault(x.device, 3)
        Model.gain = 3  # shared_state
        y = self.layer(x) * self.state.gain * Model.gain
        self.state.gain = Model.gain = 1
        self.stack.pop()
        return y
    """),
}

HARMLESS = {
    "cache by shape and card": """
        key = x.shape, x.device
        if key not in self.cache:
            self.cache[key] = torch.ones_like(x)
        return self.layer(x) + self.cache[key]
    """,
    "table that is filled once, behind a flag": """
        if not self.modes:
            TABLE["ramp"] = torch.arange(4)
            self.modes.add("ready")
        return self.layer(x) + TABLE["ramp"].to(x.device)
    """,
    "logging, a warning and a lazy import": """
        global colorsys
        import colorsys
        logging.getLogger("model").info("rows: %d", len(x))
        if not hasattr(Model, "has_warned"):
            Model.has_warned = True
            warnings.warn("slow path")
        return self.layer(x)
    """,
    "messages and times": """
        self.stack.append(f"rows: {len(x)}")
        began = time.perf_counter()
        y = self.layer(x)
        TABLE["seconds"] = time.perf_counter() - began
        return y
    """,
    "table that grows with the batch": """
        self.stack.extend(range(len(self.stack), len(x)))
        return self.layer(x) * self.stack[1]
    """,
    "scope that no result depends on, around random draws": """
        gain = random.random()
        self.stack.append("layer")
        y = self.layer(x + torch.randn_like(x)) * (gain + random.random() + np.random.rand())
        self.stack.pop()
        return y
    """,
    "generator that cannot be rewound": """
        self.stack.append("noise")
        y = self.layer(x + torch.randn_like(x)) + x.new_tensor(NOISE.random(x.shape))
        self.stack.pop()
        return y
    """,
    "flag on the replica itself": doubled_for_a_while("self.gain").replace("  # shared_state", ""),
    "flag of the thread": """
        LOCAL.gain = len(x)
        return self.layer(x) * LOCAL.gain / len(x)
    """,
    "flag under a lock": """
        with LOCK:
            self.state.gain = 2
            y = self.layer(x) * self.state.gain
            self.state.gain = 1
        return y
    """,
}


@pytest.mark.parametrize("name", RACES)
def test_write_that_another_replica_can_meet_is_reported_at_its_line(name, tmp_path):
    assert_findings_are_as_marked(RACES[name], tmp_path)


@pytest.mark.filterwarnings("ignore:slow path")
@pytest.mark.parametrize("name", HARMLESS)
def test_write_that_changes_no_result_is_no_finding(name, tmp_path):
    assert_findings_are_as_marked(script(HARMLESS[name]), tmp_path)


def test_variable_of_another_python_module_is_shared_too(tmp_path, monkeypatch):
    (tmp_path / "own_settings.py").write_text("gain = 1")
    monkeypatch.syspath_prepend(tmp_path)
    assert_findings_are_as_marked(script(doubled_for_a_while("own_settings.gain"), "import own_settings"), tmp_path, 3)
    assert sys.modules.pop("own_settings").gain == 1


def test_script_goes_on_from_one_devices_state_after_a_race_has_left_a_flag_set(tmp_path):
    source = script(doubled_for_a_while("self.options.gain")) + "assert model.module.options.gain == 1"
    (finding,) = diagnose(source, tmp_path)
    assert finding.attribute == "self.options.gain"
