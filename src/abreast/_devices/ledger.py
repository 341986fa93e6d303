"""Where each rank notes every collective before it joins it, in memory that all ranks and the launcher share.

Ranks that have parted would hang in a collective, or add up unrelated numbers. Comparing notes costs no message.
"""

import mmap
import struct
from pathlib import Path
from typing import NamedTuple

_NUMBER = struct.Struct("q")
_NOTE = struct.Struct("qIi240p")
_KEPT = 1024  # notes of each rank
_PAGE = _NUMBER.size + _KEPT * _NOTE.size
RUNNING = -1


class Note(NamedTuple):
    digest: int
    status: int  # RUNNING at a collective, and the script's exit status at its end
    line: str


class Ledger:
    def __init__(self, path: Path) -> None:
        with path.open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), 0)
        self.ranks = len(self._memory) // _PAGE

    @classmethod
    def create(cls, path: Path, ranks: int) -> "Ledger":
        path.write_bytes(bytes(ranks * _PAGE))
        return cls(path)

    def latest(self, rank: int) -> int:
        """How many notes a rank has made. They are numbered from 1."""
        return int(_NUMBER.unpack_from(self._memory, rank * _PAGE)[0])

    def write(self, rank: int, note: Note) -> int:
        number = self.latest(rank) + 1
        at = self._offset(rank, number)
        # The number goes in last, so that a reader never takes half a note for a whole one.
        _NOTE.pack_into(self._memory, at, 0, note.digest, note.status, note.line.encode()[-239:])
        self._memory[at : at + _NUMBER.size] = _NUMBER.pack(number)
        self._memory[rank * _PAGE : rank * _PAGE + _NUMBER.size] = _NUMBER.pack(number)
        return number

    def read(self, number: int) -> dict[int, Note]:
        """The notes with this number, of the ranks that have made one and still keep it."""
        notes = {}
        for rank in range(self.ranks):
            at = self._offset(rank, number)
            if number and _NUMBER.unpack_from(self._memory, at)[0] == number:
                _, digest, status, line = _NOTE.unpack_from(self._memory, at)
                if _NUMBER.unpack_from(self._memory, at)[0] == number:
                    notes[rank] = Note(digest, status, line.decode(errors="replace"))
        return notes

    def endings(self) -> dict[int, int]:
        """The exit status of each rank whose script has ended."""
        last = {rank: self.read(self.latest(rank)).get(rank) for rank in range(self.ranks)}
        return {rank: note.status for rank, note in last.items() if note is not None and note.status != RUNNING}

    def agrees(self, number: int) -> bool:
        return len({(note.digest, note.status) for note in self.read(number).values()}) <= 1

    def first_disagreement(self) -> dict[int, Note] | None:
        latest = sorted(self.latest(rank) for rank in range(self.ranks))
        # Digests accumulate, so ranks that agree at some note agreed at all before it.
        suspects = [number for number in latest if not self.agrees(number)]
        if not suspects:
            return None
        number = suspects[0]
        while not self.agrees(number - 1):
            number -= 1
        return self.read(number)

    def _offset(self, rank: int, number: int) -> int:
        return rank * _PAGE + _NUMBER.size + number % _KEPT * _NOTE.size
