"""When calls are replayed. The command reads this before it has imported torch."""

from typing import Literal, get_args

When = Literal["auto", "always", "never"]
CHOICES: tuple[When, ...] = get_args(When)


def checked_when(when: object) -> When:
    if when not in CHOICES:
        raise ValueError(f"replay={when!r} must be 'auto', 'always' or 'never'.")
    return when  # type: ignore[return-value]
