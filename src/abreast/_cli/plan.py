"""`abreast plan`."""

from typing import Any


def add_to(commands: Any) -> None:
    commands.add_parser("plan", help="say whether a script fits in memory")
