"""Fitting images and sound to a model's input."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from armlet.errors import InputError, OptionError
from armlet.graph.quantization import quantize
from armlet.graph.tensor import OPEN, TensorInfo
from armlet.tools.wav import read_wav

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_IMAGENET_MEAN, _IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


@dataclass(frozen=True)
class Preprocessing:
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    """An image becomes (pixel - mean) / std, from pixels of 0 to 255. Each is one number, or one for each channel."""
    bgr: bool = False
    sample_rate: int | None = None
    quantize: bool = False
    """Numbers given for a quantised input are real values, not stored integers."""


def read_image(path: Path, info: TensorInfo, settings: Preprocessing) -> tuple[np.ndarray, str]:
    """The image upright, resized, laid out and normalised for the input, and a note of what was done."""
    layout = _image_layout(info)
    extents = dict(zip(layout, info.shape, strict=True))
    channels = extents.get("C", 1)
    pixels = _pixels(path, _MODES[channels], extents["W"], extents["H"])
    order = _MODES[channels].replace("L", "grey")
    if settings.bgr and channels > 1:
        pixels[..., :3], order = pixels[..., 2::-1].copy(), order.replace("RGB", "BGR")
    mean, std = _normalization(info, layout, channels, settings)
    real = (pixels - np.array(mean, np.float32)) / np.array(std, np.float32)
    axes = {"N": max(extents.get("N", 1), 1), "H": real.shape[0], "W": real.shape[1], "C": channels}
    arranged = real[None].transpose(["NHWC".index(axis) for axis in layout + "".join(set("NC") - set(layout))])
    array = np.broadcast_to(arranged.reshape(arranged.shape[: len(layout)]), [axes[axis] for axis in layout])
    note = f"{axes['W']}x{axes['H']} {order}, {layout}, (pixel - {_listed(mean)}) / {_listed(std)}"
    return _stored(array, info), note


def _image_layout(info: TensorInfo) -> str:
    candidates = {2: ["HW"], 3: ["HWC", "NHW", "CHW"], 4: ["NHWC", "NCHW"]}.get(info.rank, [])
    for layout in candidates:
        extents = dict(zip(layout, info.shape, strict=True))
        is_picture = all(extents[axis] == OPEN or extents[axis] > 1 for axis in "HW")
        if is_picture and extents.get("C", 1) in _MODES and (layout != "NHW" or extents["N"] in (1, OPEN)):
            return layout
    raise InputError(f"expected a height, a width and 1, 3 or 4 channels to hold an image, got {info}")


def _pixels(path: Path, mode: str, width: int, height: int) -> np.ndarray:
    """[height, width, channels], from 0 to 255."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        size = (image.width if width == OPEN else width, image.height if height == OPEN else height)
        if image.mode.startswith(("I", "F")):  # deep grey, which `convert` would clip and round
            values = np.asarray(image, np.float32)
            is_16_bit = image.mode.startswith("I;16") or (image.mode == "I" and file.format in ("PNG", "PPM"))
            white = 65535 if is_16_bit else _white_level(values, is_float=image.mode == "F")
            grey = np.asarray(Image.fromarray(values * 255 / white).resize(size, Image.Resampling.BILINEAR))
            return np.dstack([np.full_like(grey, 255) if channel == "A" else grey for channel in mode])
        if image.has_transparency_data and mode != "RGBA":
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.atleast_3d(np.array(image.convert(mode).resize(size, Image.Resampling.BILINEAR), np.float32))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"expected an image in {str(path)!r}: {error}") from error


def _white_level(values: np.ndarray, is_float: bool) -> int:
    """Floats and 32-bit integers have no fixed range, so it is the usual one that the values clearly belong to."""
    low, high = values.min(), values.max()
    levels = (1, 255, 65535) if is_float else (255, 65535)
    for white in levels:
        overshoot = white / 100  # as filters leave
        is_lit = white == levels[0] or high >= white / 16
        if is_lit and low >= -overshoot and high <= white + overshoot:
            return white
    ranges = " or ".join(f"0 to {white}" for white in levels)
    raise ValueError(f"its pixels go from {low:g} to {high:g}, not {ranges}; scale them, or pass the tensor as .npy")


def _normalization(
    info: TensorInfo, layout: str, channels: int, settings: Preprocessing
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Model files do not say, so the default is what models of this type and layout were most often trained with."""
    for name, values in (("mean", settings.mean), ("std", settings.std)):
        if len(values) not in (0, 1, channels):
            raise OptionError(f"expected one {name}, or one for each of {channels} channels, got {len(values)}")
    if 0 in settings.std:
        raise OptionError("expected a std that is not zero")
    if settings.mean or settings.std:
        return settings.mean or (0,), settings.std or (1,)
    if info.dtype.kind in "iu" and (info.dtype.itemsize == 1 or not info.quantization):
        lowest = -128 if info.dtype == np.int8 else 0  # the pixels span the stored range
        return (info.zero_point - lowest,), (1 / info.scale,)
    if layout.endswith("CHW") and channels == 3:
        step = -1 if settings.bgr else 1
        return _IMAGENET_MEAN[::step], _IMAGENET_STD[::step]
    return ((0,), (255,)) if channels == 1 else ((127.5,), (127.5,))


def _listed(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:g}" for value in values)


def _stored(real: np.ndarray, info: TensorInfo) -> np.ndarray:
    if info.dtype.kind in "iu":
        return np.ascontiguousarray(quantize(real, info))
    return real.astype(info.dtype, order="C")


def read_sound(path: Path, info: TensorInfo, settings: Preprocessing) -> tuple[np.ndarray, str]:
    """A .wav file as mono samples from -1 to 1, cut or padded to the input's length, and a note of that."""
    long_axes = [axis for axis, extent in enumerate(info.shape) if extent > 1]
    open_axes = [axis for axis, extent in enumerate(info.shape) if extent == OPEN]
    if len(long_axes) > 1 or not long_axes + open_axes:
        raise InputError(f"expected one axis of samples to hold a waveform, got {info}; pass features as .npy")
    samples, rate = read_wav(path)
    if settings.sample_rate not in (None, rate):
        count = max(round(len(samples) * settings.sample_rate / rate), 1)
        samples, rate = np.fft.irfft(np.fft.rfft(samples), count) * (count / len(samples)), settings.sample_rate
    shape = [1] * info.rank
    axis = (long_axes or open_axes)[-1]
    shape[axis] = length = info.shape[axis] if long_axes else len(samples)
    note = f"{len(samples):,} mono samples at {rate:,} Hz"
    if length != len(samples):
        note += f", {'cut' if length < len(samples) else 'padded'} to {length:,}"
    samples = np.pad(samples[:length], (0, max(length - len(samples), 0)))
    if not info.is_real:
        samples = samples * 2**15  # a model that takes plain integers takes 16-bit PCM
    return _stored(samples.reshape(shape), info), note
