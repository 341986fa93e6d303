"""`abreast verify`."""

from typing import Any


def add_to(commands: Any) -> None:
    commands.add_parser("verify", help="compare a script on N devices with one")
