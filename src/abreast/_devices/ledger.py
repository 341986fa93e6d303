"""Where each rank notes every collective before it joins it, in memory that a node's ranks and launcher share.

Ranks that have parted would hang in a collective, or add up unrelated numbers. Comparing notes costs no message.
The launchers copy the newest notes from node to node.
"""

import mmap
import struct
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

_NUMBER = struct.Struct("q")
_LINE = struct.Struct("240p")
_NOTE = struct.Struct("qIi240p")
_KEPT = 1024  # notes of each rank
_COPIED = 32  # of those, to other nodes
RUNNING = -1
WHILE_BUSY, ALWAYS = 1, 2  # a large checkpoint takes its time, and a person may do nothing for hours


class Field(IntEnum):
    """Numbers on a rank's page."""

    LATEST = 0  # how many notes it has made; they are numbered from 1
    TOLD = 1  # how many of the lead's decisions it has sent, or has had when it last took one
    WAITING = 2  # grows for as long as it waits for another rank
    EXCUSED = 3  # whether the others must wait for work of its own: 0, WHILE_BUSY or ALWAYS
    INTERRUPTED = 4  # how often a signal, or the job's end, has reached its script


_FIELDS = len(Field) * _NUMBER.size
_HEADER = _FIELDS + _LINE.size
_PAGE = _HEADER + _KEPT * _NOTE.size


class Note(NamedTuple):
    digest: int
    status: int  # RUNNING at a collective, and the script's exit status at its end
    line: str


class Excerpt(NamedTuple):
    header: bytes
    notes: dict[int, Note]


class Ledger:
    def __init__(self, path: Path) -> None:
        with path.open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), 0)
        self.ranks = len(self._memory) // _PAGE

    @classmethod
    def create(cls, path: Path, ranks: int) -> "Ledger":
        path.write_bytes(bytes(ranks * _PAGE + 1))
        return cls(path)

    @property
    def is_called_off(self) -> bool:
        """Whether the launcher is ending the job."""
        return bool(self._memory[-1])

    def call_off(self) -> None:
        self._memory[-1] = 1

    def get(self, rank: int, field: Field) -> int:
        return int(_NUMBER.unpack_from(self._memory, rank * _PAGE + field * _NUMBER.size)[0])

    def put(self, rank: int, field: Field, number: int) -> None:
        at = rank * _PAGE + field * _NUMBER.size
        self._memory[at : at + _NUMBER.size] = _NUMBER.pack(number)  # `pack_into` would show zeros first

    def bump(self, rank: int, field: Field) -> None:
        self.put(rank, field, self.get(rank, field) + 1)

    def latest(self, rank: int) -> int:
        return self.get(rank, Field.LATEST)

    def whereabouts(self, rank: int) -> str:
        """The line at which a rank was last seen."""
        return str(_LINE.unpack_from(self._memory, rank * _PAGE + _FIELDS)[0].decode(errors="replace"))

    def seen_at(self, rank: int, line: str) -> None:
        self._memory[rank * _PAGE + _FIELDS : rank * _PAGE + _HEADER] = _LINE.pack(_encoded(line))

    def write(self, rank: int, note: Note) -> int:
        number = self.latest(rank) + 1
        self._write(rank, number, note)
        self.put(rank, Field.LATEST, number)
        return number

    def note(self, rank: int, number: int) -> Note | None:
        at = self._offset(rank, number)
        if number > 0 and _NUMBER.unpack_from(self._memory, at)[0] == number:
            _, digest, status, line = _NOTE.unpack_from(self._memory, at)
            if _NUMBER.unpack_from(self._memory, at)[0] == number:
                return Note(digest, status, line.decode(errors="replace"))
        return None

    def read(self, number: int) -> dict[int, Note]:
        """The notes with this number, of the ranks that have made one and still keep it."""
        return {rank: note for rank in range(self.ranks) if (note := self.note(rank, number)) is not None}

    def excerpt(self, rank: int, after: int) -> Excerpt:
        """For another node, which has this rank's notes up to `after`."""
        latest = self.latest(rank)  # first, so that the other fields are no older
        header = _NUMBER.pack(latest) + self._memory[rank * _PAGE + _NUMBER.size : rank * _PAGE + _HEADER]
        numbers = range(max(after, latest - _COPIED) + 1, latest + 1)
        return Excerpt(header, {number: note for number in numbers if (note := self.note(rank, number)) is not None})

    def copy_in(self, rank: int, excerpt: Excerpt) -> None:
        for number, note in excerpt.notes.items():
            self._write(rank, number, note)
        self._memory[rank * _PAGE + _NUMBER.size : rank * _PAGE + _HEADER] = excerpt.header[_NUMBER.size :]
        self.put(rank, Field.LATEST, _NUMBER.unpack_from(excerpt.header)[0])

    def endings(self) -> dict[int, int]:
        """The exit status of each rank whose script has ended."""
        last = {rank: self.note(rank, self.latest(rank)) for rank in range(self.ranks)}
        return {rank: note.status for rank, note in last.items() if note is not None and note.status != RUNNING}

    def agrees(self, number: int) -> bool:
        return len({(note.digest, note.status) for note in self.read(number).values()}) <= 1

    def first_disagreement(self) -> dict[int, Note] | None:
        latest = sorted({self.latest(rank) for rank in range(self.ranks)})
        # Digests accumulate, so ranks that agree at some note agreed at all before it.
        suspects = [number for number in latest if not self.agrees(number)]
        if not suspects:
            return None
        number = suspects[0]
        while not self.agrees(number - 1):
            number -= 1
        return self.read(number)

    def _write(self, rank: int, number: int, note: Note) -> None:
        at = self._offset(rank, number)
        # The number goes in last, so that a reader never takes half a note for a whole one.
        _NOTE.pack_into(self._memory, at, 0, note.digest, note.status, _encoded(note.line))
        self._memory[at : at + _NUMBER.size] = _NUMBER.pack(number)

    def _offset(self, rank: int, number: int) -> int:
        return rank * _PAGE + _HEADER + number % _KEPT * _NOTE.size


def _encoded(line: str) -> bytes:
    return line.encode(errors="replace")[1 - _LINE.size :]
