"""Errors in the user's input. Unlike bugs, they are shown without a traceback."""

import difflib
from collections.abc import Iterable, Sequence

MAX_LISTED_ERRORS = 20


class InputError(Exception):
    """The message gives the location, the cause and the fix."""


def raise_if_errors(errors: Sequence[str]) -> None:
    """Raise one InputError that lists the distinct `errors`, if there are any."""
    if errors:
        raise InputError("\n".join(truncate_lines(errors)))


def truncate_lines(messages: Iterable[str]) -> list[str]:
    """Return the first `MAX_LISTED_ERRORS` distinct `messages`, and a line that counts the rest."""
    lines = list(dict.fromkeys(messages))
    if len(lines) > MAX_LISTED_ERRORS:
        lines[MAX_LISTED_ERRORS:] = [f"... and {len(lines) - MAX_LISTED_ERRORS} more."]
    return lines


def format_suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `word` in `known`, or an empty string."""
    matches = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
