"""A model's inputs from what a command line names: files, numbers or noise. And its outputs back into files."""

import csv
import math
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from armlet.errors import InputError, OptionError
from armlet.graph.quantization import quantize
from armlet.graph.tensor import OPEN, Shape, TensorInfo
from armlet.tools.media import Preprocessing, read_image, read_sound
from armlet.tools.text import read_lines

RANDOM = "random"
Source = str | np.ndarray


@dataclass
class Feed:
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    """Where each array came from, and what was done to it."""


def with_shapes(inputs: Sequence[TensorInfo], shapes: Sequence[str]) -> list[TensorInfo]:
    """The inputs at the sizes of `shapes`, each written "1x3x48x320" (in input order) or "NAME=1x3x48x320"."""
    chosen = _match(inputs, shapes, "shapes")
    return [info.replace(shape=_parse_shape(chosen[info.name])) if info.name in chosen else info for info in inputs]


def _parse_shape(text: Source) -> Shape:
    extents = str(text).lower().replace(",", "x").split("x") if text else []
    if not all(extent.isdecimal() for extent in extents):
        raise OptionError(f"expected a shape such as 1x3x224x224, got {text!r}")
    return tuple(map(int, extents))


def smallest_shape(info: TensorInfo) -> Shape:
    return tuple(1 if extent == OPEN else extent for extent in info.shape)


def read_feed(
    inputs: Sequence[TensorInfo],
    arguments: Sequence[str] = (),
    settings: Preprocessing | None = None,
    seed: int = 0,
    partial: bool = False,
) -> Feed:
    """Each argument is [NAME=]SOURCE. Inputs are random if there are none or, with `partial`, where they have none."""
    sources = _match(inputs, arguments, "inputs")
    missing = [info.name for info in inputs if info.name not in sources]
    if arguments and missing and not partial:
        raise InputError(f"expected data for {missing} too: give a file, NAME=NUMBER or NAME={RANDOM}")
    feed, generator = Feed(), np.random.default_rng(seed)
    for info in inputs:
        try:
            array, note = _read(sources.get(info.name, RANDOM), info, settings or Preprocessing(), generator)
        except InputError as error:
            raise InputError(f"input {info.name!r}: {error}") from error
        feed.arrays[info.name], feed.notes[info.name] = array, note
    return feed


def _match(inputs: Sequence[TensorInfo], arguments: Sequence[str], what: str) -> dict[str, Source]:
    """The source for each input: named ones first, then the others in order."""
    names = [info.name for info in inputs]
    named: dict[str, Source] = {}
    unnamed: list[Source] = []
    for argument in arguments:
        name = max((name for name in names if argument.startswith(f"{name}=")), key=len, default=None)
        if name is not None:
            named[name] = argument[len(name) + 1 :]
        elif "=" in argument and not Path(argument).exists():
            raise InputError(f"expected one of the inputs {names}, got {argument.partition('=')[0]!r}")
        elif argument.lower().endswith(".npz"):
            arrays = _read_numpy(Path(argument))
            named |= {name: array for name, array in arrays.items() if name in names}
            unnamed += [array for name, array in arrays.items() if name not in names]
            if len(names) > 1 and (strange := [n for n in arrays if n not in names and not n.startswith("arr_")]):
                raise InputError(f"expected arrays named {names} in {argument!r}, got {strange}")
        else:
            unnamed.append(argument)
    free = [name for name in names if name not in named]
    if len(unnamed) > len(free):
        raise InputError(f"expected at most {len(names)} {what}, for {names}, got {len(named) + len(unnamed)}")
    return named | dict(zip(free, unnamed, strict=False))


def _read(
    source: Source, info: TensorInfo, settings: Preprocessing, generator: np.random.Generator
) -> tuple[np.ndarray, str]:
    if isinstance(source, np.ndarray):
        return _typed(source, info, settings), "array"
    path = Path(source)
    if not path.exists():
        if source == RANDOM:
            return random_array(info, generator), RANDOM
        if (number := _number(source)) is not None:
            return _typed(np.full(smallest_shape(info), number), info, settings), f"filled with {source}"
        raise InputError(f"expected a file, a number or {RANDOM!r}, got {source!r}, which does not exist")
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz"):
        arrays = _read_numpy(path)
        if len(arrays) != 1 and info.name not in arrays:
            raise InputError(f"expected one array in {source!r}, or one of that name, got {list(arrays)}")
        return _typed(arrays.get(info.name, next(iter(arrays.values()))), info, settings), path.name
    if suffix != ".wav" and suffix not in _image_suffixes():
        return _typed(_read_numbers(path, info), info, settings), path.name
    array, note = (read_sound if suffix == ".wav" else read_image)(path, info, settings)
    return array, f"{path.name}: {note}"


def _image_suffixes() -> Mapping[str, str]:
    from PIL import Image

    return Image.registered_extensions()


def random_array(info: TensorInfo, generator: np.random.Generator) -> np.ndarray:
    """Wide integers are 0 or 1, since they are mostly indices or masks, and those two are valid for any model."""
    shape = smallest_shape(info)
    if info.dtype.kind in "fc":
        return np.asarray(generator.uniform(-1, 1, shape), info.dtype)
    is_narrow = info.dtype.kind in "iu" and info.dtype.itemsize <= 2
    low, high = (np.iinfo(info.dtype).min, np.iinfo(info.dtype).max) if is_narrow else (0, 1)
    return np.asarray(generator.integers(low, high, shape, endpoint=True), info.dtype)


def _read_numpy(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file)
            return {"": loaded} if isinstance(loaded, np.ndarray) else {k: np.asarray(v) for k, v in loaded.items()}
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"expected whole NumPy arrays of numbers in {str(path)!r}, got something else") from error


def _number(word: str) -> int | float | None:
    for kind in (int, float):  # integers first, since float64 cannot hold every int64
        try:
            return kind(word)
        except ValueError:
            continue
    return None


def _read_numbers(path: Path, info: TensorInfo) -> np.ndarray:
    """ExecuteNetwork's format: every element in row-major order, separated by white space. Or a .csv's cells."""
    numbers, lines = [], read_lines(path)
    rows = _csv_words(lines, path) if path.suffix.lower() == ".csv" else [line.split() for line in lines]
    for row, words in enumerate(rows, start=1):
        for word in words:
            if (number := _number(word)) is None:
                raise InputError(f"{str(path)!r}, line {row}: expected a number such as -1.5, got {word[:40]!r}")
            numbers.append(number)
    shape = list(smallest_shape(info))
    if OPEN in info.shape:  # the last open axis takes what is left
        shape[info.rank - 1 - info.shape[::-1].index(OPEN)] = max(len(numbers) // max(math.prod(shape), 1), 1)
    if len(numbers) != math.prod(shape):
        raise InputError(f"expected {math.prod(shape):,} numbers for {info}, got {len(numbers):,} in {str(path)!r}")
    return np.array(numbers).reshape(shape)


def _csv_words(lines: list[str], path: Path) -> list[list[str]]:
    """The words of each row. A missing value stays, as an empty word, since skipping it would shift all the rest."""
    delimiter = ";" if any(";" in line for line in lines) else ","
    try:
        rows = [row if any(row) else [] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
    except csv.Error as error:
        raise InputError(f"expected a table of numbers in {str(path)!r}: {error}") from error
    filled = [row for row in rows if row]
    if len(set(map(len, filled))) > 1 or not any(row[-1] for row in filled):  # the lines end in a delimiter
        rows = [row[:-1] if row[-1:] == [""] else row for row in rows]
    return [[word for cell in row for word in cell.split() or [""]] for row in rows]


def _typed(array: np.ndarray, info: TensorInfo, settings: Preprocessing) -> np.ndarray:
    """The array in the input's type, where that keeps its meaning."""
    if array.dtype.kind not in "biuf" + info.dtype.kind:
        raise InputError(f"expected numbers that fit {info.dtype}, got {array.dtype}")
    if info.quantization and settings.quantize:
        return quantize(array, info)
    with np.errstate(all="ignore"):
        converted = array.astype(info.dtype)
    if info.dtype.kind in "biu" and (converted != array).any():
        advice = "; --quantize-input takes real values" if info.quantization else ""
        raise InputError(f"expected whole numbers that fit {info.dtype}, got {array[converted != array][0]}{advice}")
    return converted


def save_outputs(outputs: Mapping[str, np.ndarray], paths: Sequence[Path]) -> None:
    """Every output into one .npz, or one output into each .npy or text file, in order."""
    if len(paths) == 1 and paths[0].suffix.lower() == ".npz":
        with zipfile.ZipFile(paths[0], "w") as archive:  # np.savez would take some names for its own keywords
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
        return
    if len(paths) != len(outputs) or any(path.suffix.lower() == ".npz" for path in paths):
        raise OptionError(f"expected one .npz, or a .npy or text file for each of the {len(outputs)} outputs")
    for path, array in zip(paths, outputs.values(), strict=True):
        if path.suffix.lower() == ".npy":
            with path.open("wb") as file:
                np.save(file, array)
        else:
            path.write_text(
                " ".join(map(str, array.ravel().view(np.uint8) if array.dtype == bool else array.flat)) + "\n"
            )
