"""Text that comes from outside: the files that people write, and the names that models carry."""

import re
from pathlib import Path

from armlet.errors import InputError

_NUMBERED_LABEL = re.compile(r"(\d+)[\s:]+(\S.*)")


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


def read_labels(path: Path) -> dict[int, str]:
    """Class names by index, from a file with one on each line. Every line may start with its index."""
    lines = read_lines(path)
    numbered = [_NUMBERED_LABEL.fullmatch(line) for line in lines if line]
    if not numbered:
        raise InputError(f"expected a label on each line of {str(path)!r}, got an empty file")
    if all(numbered):
        return {int(match[1]): match[2] for match in numbered if match}
    return dict(enumerate(lines))


def shortened(name: str, most: int = 48) -> str:
    """TFLite's converter joins the names of merged layers with ";". The end of the first tells layers apart best."""
    if len(name) <= most:
        return name
    first = name.partition(";")[0] or name
    return first if len(first) <= most else "..." + first[3 - most :]
