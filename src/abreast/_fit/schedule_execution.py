"""A schedule saves memory only if each value is freed when it says. This runs one, and frees them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from abreast._base.geometry import Window
from abreast._fit.passes import COPY, Emit, Margins, Output, Pass
from abreast._fit.search import Chunks
from abreast._fit.tasks import BLANK, Kernel, Move, Schedule, Step
from abreast._fit.work import Work
from abreast._split.storage import summed_as

# Runs the recorded call with this number, as this work, on this memory.
Run = Callable[[int, Work, list[Tensor]], list[Tensor]]
# Takes a chunk of the result at this position, and is told whether the body has finished with its memory.
Emitter = Callable[[int, Tensor, bool], None]


def execute(schedule: Schedule, memory: dict[int, Any], run: Run, emit: Emitter | None = None) -> None:
    """`memory` has the values that are there, before and after."""
    for value in schedule.dropped:
        del memory[value]
    for at, step in enumerate(schedule.steps):
        task, action = step.task, step.task.action
        for value in task.makes:
            memory.pop(value, None)
        if type(action) is Kernel:
            memory.update(zip(task.makes, _kernel(step, schedule, memory, run), strict=True))
        elif type(action) is Pass:
            memory.update(zip(task.makes, _loop(action, schedule.passes[at], memory, run), strict=True))
        elif type(action) is Move:
            memory[task.makes[0]] = _moved(memory[task.reads[0]], action)
        else:
            assert type(action) is Emit
            assert emit is not None
            memory[task.makes[0]] = emit(action.position, memory[task.reads[0]], task.reads[0] in step.frees)
        for value in step.frees:
            del memory[value]


def _flat(memory: Tensor, nbytes: int) -> Tensor:
    return memory.as_strided((nbytes // memory.itemsize,), (1,))


def _kernel(step: Step, schedule: Schedule, memory: dict[int, Any], run: Run) -> list[Tensor]:
    task, (work, node, _) = step.task, step.task.action
    given = []
    for position, (value, view) in enumerate(zip(task.reads, work.views, strict=True)):
        if task.writes_first and not position and step.overwrites is None:
            nbytes = schedule.sizes[task.makes[0]]
            given.append(view.blank(nbytes) if value == BLANK else _flat(memory[value], nbytes).clone())
        elif value == BLANK:
            given.append(view.blank(view.layout.extent + view.window.offset * view.itemsize))
        else:
            given.append(memory[value])
    if step.overwrites is not None and not task.writes_first:
        work = work.overwriting(step.overwrites)
    return work.run([None, None], given) if node == COPY else run(node, work, given)


def _moved(memory: Any, move: Move) -> Any:
    if hasattr(memory, "abreast_is_opaque"):
        return memory
    if move.to_host:
        return _flat(memory, move.nbytes).cpu(), memory.device
    return memory[0].to(memory[1])


def _loop(of: Pass, all_chunks: Sequence[Chunks], memory: dict[int, Any], run: Run) -> list[Tensor]:
    results: list[Any] = [None] * len(of.outputs)
    start = rows = 0
    body = all_chunks[0].body

    def emit(position: int, chunk: Tensor, is_free: bool) -> None:
        output, own = of.outputs[position], range(start, start + rows)
        is_all = is_free and rows == of.length and not output.is_sum
        results[position] = chunk if is_all else _with_chunk(results[position], chunk, output, own, body.margins, of)

    for rows, count, body, schedule in all_chunks:
        for _ in range(count):
            inner = {}
            for value, position, view, step in body.inputs:
                whole = memory[of.reads[position]]
                if step and (first := start - body.margins[0]):
                    element = view.element._replace(conjugate=False, negative=False)
                    whole = element.view(whole, Window((0,), (1,), first * step))
                inner[value] = whole
            execute(schedule, inner, run, emit)
            start += rows
    return [
        result.to(output.view.element.dtype) if output.is_sum else result
        for result, output in zip(results, of.outputs, strict=True)
    ]


def _with_chunk(
    result: Tensor | None, chunk: Tensor, output: Output, rows: range, margins: Margins, of: Pass
) -> Tensor:
    if output.is_sum:
        chunk = _flat(chunk, output.nbytes)
        return chunk.to(summed_as(chunk.dtype)) if result is None else result.add_(chunk)
    if output.period is None:
        return chunk
    result = output.view.blank(output.nbytes) if result is None else result
    periods, period = output.nbytes // output.period, output.period // output.view.itemsize
    unit, taken = period // output.units, of.own_units(output.units, len(rows), margins)
    band = result.as_strided(
        (periods, unit * len(taken)), (period, 1), unit * max(output.units // of.length, 1) * rows.start
    )
    own = Window(tuple(band.shape), (unit * of.held(output.units, len(rows) + sum(margins)), 1), unit * taken.start)
    band.copy_(output.view.element.view(chunk, own))
    return result
