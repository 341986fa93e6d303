"""An optional C++ extension, which applies the plans that Python has made without the trip to Python.

It uses torch's C++ internals, so it is compiled on the user's machine, once for each build of torch. Without a compiler
everything runs in Python, which is also the extension's oracle.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock

from abreast._base.words import tell

SWITCH = "ABREAST_NO_EXTENSION"
_HERE = Path(__file__).parent
_NAME = "abreast_extension"
_MOST_SECONDS = 900


class Outlet(Protocol):
    """Writes instructions for one set of followers."""

    def repeat(self, ops: dict[Any, bool], /) -> object:
        """Do what `_split/repeats.py` does for these operators, for as long as the result lives."""


class Extension(Protocol):
    def outlet(self, errands: Any, /) -> Outlet: ...

    def connect(self, tensor: type, rows: type, sum: type, remote: type, /) -> None:
        """Name the Python classes whose objects it reads and makes."""

    def learn(
        self, op: Any, recipe: Any, stored: Callable[..., None] | None, stream: Any, outlet: Outlet | None, /
    ) -> None:
        """Follow this recipe for calls like the one that is being dispatched, on this stream.

        Where autograd stores a gradient, `stored` gets the leaf with None before a kernel, and with the result after.
        """

    def follower(self, interpreter: Any, reader: Any, device: int, /) -> Callable[[], None]:
        """Returns what carries out an outlet's instructions, until it finds another kind or none."""

    def ask_before_writing(self, key: str, ops: Sequence[Any], /) -> object:
        """Do what `copies.asking_before_writing` does, for as long as the result lives."""

    def front_entry(self, op: Any, /) -> object:
        """Stand in front of the operator's entry handler, for as long as the result lives."""

    def learn_entry(self, op: Any, session: Any, work: int, /) -> None:
        """Calls like the one that is being handled need no cut, and do this much work."""

    def known(self) -> int:
        """How many recipes it has, or entries if those are more."""

    def forget(self, kept: int, /) -> None:
        """Keep only so many recipes and entries: those that it has used last."""

    def follow(self, wanted: bool, /) -> None:
        """Whether to follow what it has learned, or to leave every call to Python."""

    def watch_kernels(self, watcher: Callable[[bool], None] | None, /) -> None:
        """The watcher is given True as a kernel starts, and False as it ends."""

    def followed(self) -> int:
        """How many calls it has handled."""


def _torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")  # importing it takes seconds, which a launcher need not spend
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


def _library() -> Path:
    sources = sorted([*_HERE.glob("*.h"), *_HERE.glob("*.cpp")])
    digest = hashlib.sha256(str(sysconfig.get_config_var("EXT_SUFFIX")).encode())
    for source in (*sources, _torch_folder() / "version.py"):
        digest.update(source.read_bytes())
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (it cannot raise)
    return Path(cache, "abreast", f"extension-{digest.hexdigest()[:16]}.so")


def identity() -> str:
    """Equal in processes whose extensions can read each other's instructions, and empty where there is none."""
    return "" if load() is None else _library().name


def can_compile() -> bool:
    command = shlex.split(os.environ.get("CXX") or "c++")
    return bool(command and shutil.which(command[0])) and Path(sysconfig.get_path("include"), "Python.h").exists()


def _compile(target: Path) -> str | None:
    """Returns the compiler's complaint, if it has one."""
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        command = [sys.executable, "-P", str(_HERE / "compiling.py")]
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, timeout=_MOST_SECONDS)
        except subprocess.TimeoutExpired as error:
            return str(error)
        if done.returncode:
            return (done.stdout + done.stderr).decode(errors="replace")
        next(Path(folder).glob("*.so")).replace(target)
    return None


def build() -> None:
    """Compile the extension, unless that has been done or tried before, or cannot be."""
    if os.environ.get(SWITCH) or (library := _library()).exists() or not can_compile():
        return
    log = library.with_suffix(".log")
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs speed
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if library.exists() or log.exists():
                return
            tell(f"compiling the fast path for this torch, once. It takes under a minute; {SWITCH}=1 does without.")
            if (complaint := _compile(library)) is not None:
                log.write_text(complaint)
                tell(f"that failed, so each operator will cost more. See {log}, and delete it to try again.")


@functools.cache
def load() -> Extension | None:
    """The extension, if it has been built. Import torch first."""
    if os.environ.get(SWITCH) or not (library := _library()).exists():
        return None
    spec = importlib.util.spec_from_file_location(_NAME, library)
    assert spec is not None
    try:
        module: Any = importlib.util.module_from_spec(spec)
        assert spec.loader is not None
        spec.loader.exec_module(module)
    except ImportError:  # as when the cache is shared with a machine that has newer system libraries
        return None
    extension: Extension = module
    return extension
