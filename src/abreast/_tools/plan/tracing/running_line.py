"""The right guess for a value depends on what the script does with it, which the text of the running line tells."""

import ast
import functools
import linecache
import sys
from collections.abc import Iterator

from abreast._base.frames import is_own, module_name, stack

_LOOPS = ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp


def _running() -> Iterator[list[ast.AST]]:
    """For each frame outside torch and abreast, from the innermost: the nodes around its line, from the outermost."""
    for frame in stack(sys._getframe(1)):
        if not is_own(file := frame.f_code.co_filename) and module_name(frame).partition(".")[0] != "torch":
            yield _around(file, frame.f_lineno)


@functools.cache
def _tree(file: str) -> ast.AST:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return ast.Module([], [])


@functools.cache
def _around(file: str, line: int) -> list[ast.AST]:
    nodes = (each for each in ast.walk(_tree(file)) if isinstance(each, (*_LOOPS, ast.Assert, ast.If)))
    return [each for each in nodes if each.lineno <= line <= _last_line(each)]


def _last_line(node: ast.stmt | ast.expr) -> int:
    """An `if` counts only for its condition."""
    return (node.test if isinstance(node, ast.If) else node).end_lineno or node.lineno


def is_asserted() -> bool:
    """Whether the line is an `assert`, or the condition of an `if` that raises."""
    nodes = next(_running(), [])
    raises = (isinstance(each, ast.If) and isinstance(each.body[-1], ast.Raise) for each in nodes)
    return any(raises) or any(isinstance(each, ast.Assert) for each in nodes)


def is_in_while() -> bool:
    """Whether the innermost loop that is running is a `while`."""
    loops = (node for nodes in _running() for node in reversed(nodes) if isinstance(node, _LOOPS))
    return isinstance(next(loops, None), ast.While)
