"""How the commands speak to their user."""

import sys


class CommandError(Exception):
    """The command cannot run, for the reason given."""


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
