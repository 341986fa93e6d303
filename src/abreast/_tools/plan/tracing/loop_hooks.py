"""A script's own text says when its later phases come. This gives `Shortener` its loops, counters and periods.

Words are only inserted, so no line moves.
"""

import ast
import itertools
import re
from collections.abc import Iterator, Sequence, Set
from contextlib import AbstractContextManager
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from abreast._base.frames import Line, is_users
from abreast._base.patching import around, wrapped

SHORTENER, FORWARD_LOOPS = "__abreast_shortener__", "__abreast_forward_loops__"
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
_sites = itertools.count()

Hook = tuple[ast.expr, str, list[ast.expr]]  # a value, the method that it goes through, and what that may evaluate


class Hooked(NamedTuple):
    """Which loops get hooks."""

    trainers: Set[str] | None  # those that train, unless it is None. It names functions that are known to.
    lines: Set[Line]  # and each `for` around one of these, at which a model is called again and again


def with_hooks(source: bytes, path: str, hooked: Hooked) -> bytes:
    try:
        tree = ast.parse(text := decode_source(source))
    except (SyntaxError, ValueError):
        return source
    hooks: dict[ast.expr, tuple[str, list[ast.expr]]] = {}
    for value, method, others in () if hooked.trainers is None else _hooks(tree, hooked.trainers):
        hooks.setdefault(value, (f"{SHORTENER}.{method}", []))[1].extend(others)  # nested loops find the same value
    for loop in _loops_around(tree, {each.number for each in hooked.lines if Path(each.file) == Path(path).absolute()}):
        if loop.iter not in hooks:
            hooks[_enumerated(loop.iter)] = f"{FORWARD_LOOPS}.values", _indexed(loop, tree)
    insertions = []
    for value, (method, others) in hooks.items():
        lazily = "".join(f", lambda: ({ast.unparse(each)})" for each in dict.fromkeys(others))
        insertions += [(value.lineno, value.col_offset, f"{method}({next(_sites)}, (")]
        insertions += [(value.end_lineno or 0, value.end_col_offset or 0, f"){lazily})")]
    lines = text.encode().split(b"\n")
    for number, column, words in sorted(insertions, reverse=True):
        lines[number - 1] = lines[number - 1][:column] + words.encode() + lines[number - 1][column:]
    return in_utf_8(lines) if insertions else source


def hooks_in_imports(hooked: Hooked) -> AbstractContextManager[None]:
    """The same for the user's own modules."""

    def get_code(stock: Any, loader: SourceFileLoader, name: str) -> Any:
        if not is_users(loader.path):
            return stock(loader, name)
        source = with_hooks(loader.get_data(loader.path), loader.path, hooked)
        return compile(source, loader.path, "exec", dont_inherit=True)

    return wrapped(SourceFileLoader, get_code=around(get_code))


def in_utf_8(lines: list[bytes]) -> bytes:
    """A script of these lines, whatever encoding it has declared."""
    first = [re.sub(rb"^(\s*#.*coding[:=]\s*)[-\w.]+", rb"\1utf-8", line) for line in lines[:2]]
    return b"\n".join([*first, *lines[2:]])


def _hooks(tree: ast.Module, trainers: Set[str]) -> Iterator[Hook]:
    trains = {"backward", "step", *trainers}
    functions = {each: _calls(each) for each in ast.walk(tree) if isinstance(each, _FUNCTIONS)}
    while more := {each.name for each, calls in functions.items() if calls & trains} - trains:
        trains |= more
    for loop in ast.walk(tree):
        if not isinstance(loop, ast.For | ast.While) or not _calls(loop) & trains:
            continue
        branches = [each for each in ast.walk(loop) if isinstance(each, ast.If)]
        if isinstance(loop, ast.While):
            yield loop.test, "condition", []
            yield from _counters(loop, [loop.test, *(each.test for each in branches)])
        elif not isinstance(loop.iter, ast.Tuple):
            names = {each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name)}
            yield loop.iter, "values", _landmarks(names, [loop]) + _indexed(loop, tree)
            # This loop ends soon anyway, and must not be left before its own landmarks.
            yield from _counters(loop, [each.test for each in branches if not _leaves_loop(each)])
        for branch in branches:
            yield from _periods(branch.test)


def _loops_around(tree: ast.Module, lines: Set[int]) -> Iterator[ast.For]:
    loops = (each for each in ast.walk(tree) if isinstance(each, ast.For))
    return (loop for loop in loops if any(loop.lineno <= each <= (loop.end_lineno or 0) for each in lines))


def _indexed(loop: ast.For, tree: ast.Module) -> list[ast.expr]:
    """What the loop, or a function that it calls, takes elements of. Any of that may be its data."""
    called = _calls(loop)
    bodies = [loop, *(each for each in ast.walk(tree) if isinstance(each, _FUNCTIONS) and each.name in called)]
    bases = (each.value for body in bodies for each in ast.walk(body) if isinstance(each, ast.Subscript))
    return list({ast.unparse(each): each for each in bases if isinstance(each, ast.Name)}.values())


def _enumerated(values: ast.expr) -> ast.expr:
    """`enumerate` hides the length of what it is given."""
    match values:
        case ast.Call(func=ast.Name(id="enumerate"), args=[inner, *_]) if not isinstance(inner, ast.Starred):
            return inner
    return values


def _calls(node: ast.AST) -> set[str]:
    called = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    return {getattr(each, "attr", None) or getattr(each, "id", "") for each in called}


def _leaves_loop(branch: ast.If) -> bool:
    return any(isinstance(each, ast.Break | ast.Return) for each in branch.body)


def _is_harmless(value: ast.expr) -> bool:
    """Whether it can be evaluated once more."""
    return not any(isinstance(each, ast.Call | ast.NamedExpr | ast.Await | ast.Yield) for each in ast.walk(value))


def _is_remainder(node: ast.AST) -> TypeGuard[ast.BinOp]:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)


def _comparisons(within: Sequence[ast.AST]) -> Iterator[ast.Compare]:
    return (each for root in within for each in ast.walk(root) if isinstance(each, ast.Compare))


def _landmarks(counters: set[str], within: Sequence[ast.AST]) -> list[ast.expr]:
    """What a counter is compared with."""

    def counts(value: ast.expr) -> bool:
        names = (each for each in ast.walk(value) if isinstance(each, ast.Name | ast.Attribute))
        return not counters.isdisjoint(map(ast.unparse, names))

    found = []
    for sides in ([each.left, *each.comparators] for each in _comparisons(within)):
        if any(counts(side) and not _is_remainder(side) for side in sides):
            found += [side for side in sides if not counts(side) and _is_harmless(side)]
    return found


def _counters(loop: ast.AST, tests: Sequence[ast.expr]) -> Iterator[Hook]:
    for each in ast.walk(loop):
        if isinstance(each, ast.AugAssign) and isinstance(each.op, ast.Add) and ast.unparse(each.value) == "1":
            landmarks = _landmarks({ast.unparse(each.target)}, tests)
            if landmarks and _is_harmless(each.target):
                yield each.value, "increment", [each.target, *landmarks]


def _periods(test: ast.expr) -> Iterator[Hook]:
    """Each `step % period`, with the period and any remainder that it is compared with."""
    awaited = {each.left: each.comparators[:1] for each in _comparisons([test])}
    for each in filter(_is_remainder, ast.walk(test)):
        if all(map(_is_harmless, others := [each.right, *awaited.get(each, ())])):
            yield each, "remainder", others
