"""Text that comes from outside: the files that people write, and the names that models carry."""

import re
from pathlib import Path

from armlet.errors import InputError

_NUMBERED_LABEL = re.compile(r"(\d{1,9})[\s:]+(\S.*)")


def printable(text: object) -> str:
    """The text with control characters, and others that a terminal would act on, spelled as escapes."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(text))


def read_lines(path: Path) -> list[str]:
    """The stripped lines of a UTF-8 file, without blank ones at its end."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{str(path)!r}: expected UTF-8 text, got other bytes at offset {error.start}") from error
    return [line.strip() for line in text.rstrip().split("\n")]


def read_labels(path: Path) -> list[dict[int, str]]:
    """Each way to read a file with a class on each line as names by index, the likeliest first.

    A leading number may be an index or part of the name, as in "20 km/h", and a blank line may be a class without a
    name or only a gap. The number of classes in the model tells which.
    """
    lines = read_lines(path)
    filled = [line for line in lines if line]
    if not filled:
        raise InputError(f"expected a label on each line of {str(path)!r}, got an empty file")
    readings = [dict(enumerate(lines)), dict(enumerate(filled))]
    numbered = {int(match[1]): match[2] for match in map(_NUMBERED_LABEL.fullmatch, filled) if match}
    if len(numbered) < len(filled):
        return readings
    # What follows a quantity is its unit, which repeats.
    are_names = 3 * len(set(numbered.values())) > 2 * len(numbered)
    return [numbered, *readings] if are_names else [*readings, numbered]


def shortened(name: str, most: int = 48) -> str:
    """TFLite's converter joins the names of merged layers with ";". The end of the first tells layers apart best."""
    if len(name) <= most:
        return name
    first = name.partition(";")[0] or name
    return first if len(first) <= most else "..." + first[3 - most :]
