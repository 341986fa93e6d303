"""Compiled code opens its files itself. This lists what training scripts save and load with."""

import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from abreast._patching import patched
from abreast._split.tally import Reason, Why
from abreast._split.tensor import gather_within
from abreast._unison.calls import Call, Role, standing_for
from abreast._unison.disk import Disk
from abreast._unison.files import argument
from abreast._unison.handles import MOST_COPIED_BYTES
from abreast._unison.imports import Patcher


class _Function(NamedTuple):
    module: str
    name: str  # within the module
    parameter: str  # that names the file
    position: int


# These write a whole file in one call.
_WRITERS = (
    _Function("torch.jit._script", "RecursiveScriptModule.save", "f", 1),
    _Function("torch.jit", "ScriptFunction.save", "filename", 1),
    _Function("torch.autograd.profiler", "profile.export_chrome_trace", "path", 1),
    _Function("safetensors", "serialize_file", "filename", 1),
    _Function("cv2", "imwrite", "filename", 0),
    _Function("pyarrow.parquet", "write_table", "where", 1),
    _Function("pyarrow.feather", "write_feather", "dest", 1),
    _Function("soundfile", "write", "file", 0),
    _Function("SimpleITK", "WriteImage", "fileName", 1),
)
_READERS = (
    _Function("torch.jit", "load", "f", 0),
    _Function("safetensors", "safe_open", "filename", 0),
    _Function("cv2", "imread", "filename", 0),
    _Function("pyarrow.parquet", "read_table", "source", 0),
)
# These keep a file open, to read and to write. The other ranks work on a copy.
_KEEPERS = (
    _Function("sqlite3", "connect", "database", 0),
    _Function("sqlite3.dbapi2", "connect", "database", 0),
    _Function("h5py", "File.__init__", "name", 1),
)

_Redirected = Callable[[Any], Any]


class Compiled:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._calls = disk.calls
        self._copies: dict[str, str] = {}

    def patchers(self) -> list[tuple[str, Patcher]]:
        tables = ((_WRITERS, self._write), (_READERS, self._read), (_KEEPERS, self._keep))
        return [
            (function.module, functools.partial(self._patches, function, handle))
            for table, handle in tables
            for function in table
        ]

    def _patches(self, function: _Function, handle: Any, owner: Any) -> Iterator[AbstractContextManager[None]]:
        *within, name = function.name.split(".")
        for step in within:
            owner = getattr(owner, step, None)
        if (stock := getattr(owner, name, None)) is None:  # another release of the library
            return
        wrapper = self._wrapped(stock, function, handle)
        yield patched(owner, **{name: wrapper if within else standing_for(stock, wrapper)})

    def _wrapped(self, stock: Any, function: _Function, handle: Any) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            def with_path(path: Any) -> Any:
                if len(args) > function.position:
                    return stock(*args[: function.position], path, *args[function.position + 1 :], **kwargs)
                return stock(*args, **{**kwargs, function.parameter: path})

            path = argument(args, kwargs, function.parameter, function.position)
            if not isinstance(path, str | os.PathLike) or path in ("", ":memory:") or kwargs.get("uri"):
                return stock(*args, **kwargs)
            if function.module == "h5py" and argument(args, kwargs, "mode", 2) in ("r", None):
                return self._read(path, with_path)
            return handle(path, with_path)

        return call

    def _write(self, path: Any, write: _Redirected) -> Any:
        call = self._disk.call_on(path, changes=True)

        def replace() -> Any:
            return self._calls.act(self._disk.unfinished.replace, path, write)

        if call.role is Role.OWN:
            return replace() if self._calls.ranks.is_own_process else write(path)
        if call.role is Role.TOGETHER:
            return self._disk.change((call.key, "write"), path, replace, lambda: None)
        self._disk.leave_to_lead(path, 0)
        return None

    def _read(self, path: Any, read: _Redirected) -> Any:
        if (call := self._disk.call_on(path, changes=False)).role is Role.OWN:
            return read(path)
        path = self._disk.named(path)
        copy = self._disk.before_reading(call, path, lambda: None)
        return read(path if copy is None else self._with_name(copy, path))

    def _with_name(self, descriptor: int, like: Any) -> str:
        """It lasts until the same file is copied again."""
        with self._calls.acting(), open(descriptor, "rb") as source:
            name = self._fresh_copy(like)
            with open(name, "wb") as target:
                shutil.copyfileobj(source, target)
        return name

    def _fresh_copy(self, path: Any) -> str:
        if (earlier := self._copies.pop(os.path.abspath(path), None)) is not None:
            shutil.rmtree(Path(earlier).parent)
        name = f"{tempfile.mkdtemp(dir=self._disk.folder)}/{os.path.basename(path)}"
        return self._copies.setdefault(os.path.abspath(path), name)

    def _keep(self, path: Any, keep: _Redirected) -> Any:
        if (call := self._disk.call_on(path, changes=True)).role is Role.OWN:
            return keep(path)
        own = path if self._calls.is_lead else self._stand_in(call, path)
        if call.role is Role.ASIDE:
            return keep(own)
        if self._calls.is_lead:
            self._disk.look(call, path, "exists", os.path.exists)
        self._calls.barrier((call.key, "copied"))
        return self._calls.act(keep, own)

    def _stand_in(self, call: Call, path: Any) -> Any:
        """A copy that this rank has kept up to date is not made again, since it may still be open."""
        exists = self._disk.look(call, path, "exists", os.path.exists)
        with self._calls.acting():
            if (copy := self._copies.get(os.path.abspath(path))) and (exists or call.role is Role.ASIDE):
                return copy
            if os.path.isfile(path) and os.path.getsize(path) > MOST_COPIED_BYTES:
                return path  # a data set, which all ranks had better only read
            copy = self._fresh_copy(path)
            for suffix in ("", "-wal"):
                if os.path.isfile(f"{path}{suffix}"):
                    shutil.copyfile(f"{path}{suffix}", copy + suffix)
            return copy

    @contextmanager
    def saving_once(self) -> Iterator[None]:
        stock = torch.save

        @functools.wraps(stock)
        def save(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
            if not isinstance(f, str | os.PathLike):
                stock(obj, f, *args, **kwargs)
                return
            if self._calls.ranks.can_meet:
                gather_within(obj, Why("torch.save", Reason.LEAVES_TORCH))
            self._write(f, lambda path: stock(obj, path, *args, **kwargs))

        with patched(torch, save=save), patched(torch.serialization, save=save):
            yield
