"""Text that came from a user, a file or a crashed process, made safe to store and to show."""

import re

_MOST_CHARACTERS = 1000
# Control characters except the line feed, line separators, bidirectional controls, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Replace with a space each character that a terminal would act on or a database refuse. Line feeds are kept."""
    return _UNSAFE.sub(" ", text)


def one_line(text: str) -> str:
    """Return the text as one printable line, cut to a length that fits a message."""
    return printable(text[:_MOST_CHARACTERS]).replace("\n", " ")


def quoted(value: str) -> str:
    """Mark a value of the user's in a message, so that `without_quoted` can remove it from what is stored."""
    return f"`{value.replace('`', '')}`"


def without_quoted(text: str) -> str:
    return re.sub(r"`[^`]*`", "...", text)
