"""Every rank lists a folder as the lead does, and in the lead's order: another machine's disk would have its own."""

import os
from typing import Any, NamedTuple

from abreast._patching import Entries
from abreast._unison.calls import Role, standing_for
from abreast._unison.disk import Disk


class _Entry(NamedTuple):
    name: Any
    kinds: tuple[bool, bool, bool]  # a folder, a file, a link


class _LeadsEntry:
    """An `os.DirEntry`, which cannot be made from Python."""

    __class__: Any = os.DirEntry

    def __init__(self, folder: Any, entry: _Entry) -> None:
        self.name = entry.name
        self.path = os.path.join(folder, entry.name)
        self._is_folder, self._is_file, self._is_link = entry.kinds

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is_folder and (follow_symlinks or not self._is_link)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is_file and (follow_symlinks or not self._is_link)

    def is_symlink(self) -> bool:
        return self._is_link

    def is_junction(self) -> bool:
        return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


def _kinds(entry: Any) -> tuple[bool, bool, bool]:
    try:
        return entry.is_dir(), entry.is_file(), entry.is_symlink()
    except OSError:  # a link that leads in a circle
        return False, False, True


def listing_functions(disk: Disk) -> dict[str, Any]:
    stock_list, stock_scan = os.listdir, os.scandir

    def listdir(path: Any = None) -> Any:
        call = disk.call_on("." if path is None else path, changes=False)
        return (
            stock_list(path)
            if call.role is Role.OWN
            else disk.look(call, "." if path is None else path, "list", stock_list)
        )

    def scanned(path: Any) -> list[_Entry]:
        with stock_scan(path) as entries:
            return [_Entry(entry.name, _kinds(entry)) for entry in entries]

    def scandir(path: Any = None) -> Any:
        folder = "." if path is None else path
        if (call := disk.call_on(folder, changes=False)).role is Role.OWN:
            return stock_scan(path)
        return Entries(_LeadsEntry(folder, entry) for entry in disk.look(call, folder, "scandir", scanned))

    return {"listdir": standing_for(stock_list, listdir), "scandir": standing_for(stock_scan, scandir)}
