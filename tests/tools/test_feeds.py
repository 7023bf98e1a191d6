import struct
import wave

import numpy as np
import pytest
from PIL import Image

from armlet import InputError, OptionError, Quantization, TensorInfo
from armlet.tools.feeds import read_feed, save_outputs, with_shapes
from armlet.tools.media import Preprocessing
from armlet.tools.text import read_labels

SAVED_FORMS = {
    "plain": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "blank lines": lambda text: text + "\n \n\n",
    "no final newline": str.rstrip,
}


def read(path, shape, dtype=np.float32, quantization=None, **settings):
    feed = read_feed([TensorInfo(shape, dtype, quantization, "x")], [str(path)], Preprocessing(**settings))
    assert feed.arrays["x"].dtype == dtype
    return feed.arrays["x"]


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_text_files_read_the_same_however_they_were_saved(tmp_path, form):
    path = tmp_path / "file.txt"
    path.write_bytes(SAVED_FORMS[form]("1 -2.5\n3e1\t4\n").encode())
    assert read(path, (2, 2)).tolist() == [[1, -2.5], [30, 4]]
    path.write_bytes(SAVED_FORMS[form]("café\n\n3 toed sloth\n").encode())
    assert read_labels(path)[0] == {0: "café", 1: "", 2: "3 toed sloth"}
    path.write_bytes(SAVED_FORMS[form]("0  person\n2: fire hydrant\n").encode())
    assert read_labels(path)[0] == {0: "person", 2: "fire hydrant"}


@pytest.mark.parametrize(
    ("content", "dtype", "message"),
    [
        (b"1 2 3", "float32", "expected 2 numbers for float32.2., got 3"),
        (b"1\n2,5", "float32", "line 2: .* got '2,5'"),
        (b"1 300", "uint8", "fit uint8, got 300"),
        (b"1 0.5", "int32", "fit int32, got 0.5"),
        (b"1 " + b"9" * 30, "int64", "fit int64"),
        ("1 2".encode("utf-16"), "float32", "UTF-8"),
    ],
)
def test_text_that_does_not_fit_is_refused(tmp_path, content, dtype, message):
    (tmp_path / "x.txt").write_bytes(content)
    with pytest.raises(InputError, match=f"input 'x': .*{message}"):
        read(tmp_path / "x.txt", (2,), dtype)


def test_an_empty_label_file_is_refused(tmp_path):
    (tmp_path / "labels.txt").write_text("\n")
    with pytest.raises(InputError, match="empty file"):
        read_labels(tmp_path / "labels.txt")


def test_text_fills_an_open_axis_and_keeps_every_bit(tmp_path):
    (tmp_path / "x.csv").write_text(f"1,2\n{2**62 + 1},4\n")
    assert read(tmp_path / "x.csv", (None, 2), np.int64).tolist() == [[1, 2], [2**62 + 1, 4]]


def test_real_numbers_are_quantised_only_on_request():
    quantization = Quantization(0.25, 10)
    assert read("0.5", (2,), np.uint8, quantization, quantize=True).tolist() == [12, 12]
    with pytest.raises(InputError, match="--quantize-input"):
        read("0.5", (2,), np.uint8, quantization)


def test_inputs_go_by_name_and_then_in_order(tmp_path):
    infos = [TensorInfo((None,), name=name) for name in ("a", "a=b", "c")]
    np.savez(tmp_path / "x.npz", c=[7.0, 8.0])
    feed = read_feed(with_shapes(infos, ["a=b=3"]), ["a=b=1", str(tmp_path / "x.npz"), "2"])
    assert {name: x.tolist() for name, x in feed.arrays.items()} == {"a": [2], "a=b": [1, 1, 1], "c": [7, 8]}
    for arguments, message in [(["1"], "data for"), (["d=1"], "got 'd'"), (["1"] * 4, "at most 3")]:
        with pytest.raises(InputError, match=message):
            read_feed(infos, arguments)


@pytest.mark.parametrize("suffix", ["npy", "npz", "png", "wav"])
@pytest.mark.parametrize("content", [b"", b"<html>not found</html>", b"PK\x03\x04cut short"])
def test_damaged_files_are_refused(tmp_path, suffix, content):
    (tmp_path / f"x.{suffix}").write_bytes(content)
    with pytest.raises(InputError, match=f"x.{suffix}"):
        read(tmp_path / f"x.{suffix}", (1, 8) if suffix == "wav" else (4, 4))


PIXELS = np.arange(2 * 5 * 3, dtype=np.uint8).reshape(2, 5, 3) * 8


def saved(tmp_path, image, **options):
    image.save(tmp_path / "image.png", **options)
    return tmp_path / "image.png"


def test_an_image_takes_the_layout_and_type_of_the_input(tmp_path):
    path = saved(tmp_path, Image.fromarray(PIXELS))
    np.testing.assert_array_equal(read(path, (1, 2, 5, 3), np.uint8, Quantization(1 / 128, 128)), [PIXELS])
    np.testing.assert_array_equal(read(path, (2, 5, 3), np.int8, Quantization(1 / 255, -3)), PIXELS.astype(int) - 128)
    np.testing.assert_allclose(read(path, (1, 2, 5, 3)), [PIXELS / 127.5 - 1], atol=1e-6)
    planar = read(path, (2, 3, None, None), mean=(1, 2, 3), std=(2,), bgr=True)
    np.testing.assert_array_equal(planar, [((PIXELS[..., ::-1] - [1, 2, 3]) / 2).transpose(2, 0, 1)] * 2)
    grey = np.asarray(Image.fromarray(PIXELS).convert("L"))
    for shape in [(2, 5), (1, 2, 5), (1, 1, 2, 5), (1, 2, 5, 1)]:
        np.testing.assert_allclose(read(path, shape), grey.reshape(shape) / 255, atol=1e-6)
    assert read(path, (1, 3, 8, 6)).shape == (1, 3, 8, 6)
    with pytest.raises(InputError, match="channels"):
        read(path, (1, 640))
    with pytest.raises(OptionError, match="each of 3 channels"):
        read(path, (1, 2, 5, 3), mean=(1, 2))


def test_an_image_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera lay on its side
    path = saved(tmp_path, Image.fromarray(np.rot90(PIXELS)), exif=exif)
    np.testing.assert_array_equal(read(path, (None, None, 3), np.uint8), PIXELS)


@pytest.mark.parametrize(
    ("image", "colour"),
    [
        (Image.new("L", (2, 2), 40), [40] * 3),
        (Image.new("1", (2, 2), 1), [255] * 3),
        (Image.new("I;16", (2, 2), 40 * 257), [40] * 3),
        (Image.new("RGB", (2, 2), (9, 99, 199)).quantize(), [9, 99, 199]),
        (Image.new("RGBA", (2, 2), (9, 99, 199, 255)), [9, 99, 199]),
        (Image.new("RGBA", (2, 2), (9, 99, 199, 0)), [255] * 3),
        (Image.new("LA", (2, 2), (0, 51)), [204] * 3),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_every_kind_of_image_gives_its_colour(tmp_path, image, colour):
    assert read(saved(tmp_path, image), (1, 2, 2, 3), np.uint8)[0, 0, 0].tolist() == colour


def write_sound(path, frames, width, channels=1, rate=8000):
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        steps = [int(x * 2 ** (8 * width - 1)) + 128 * (width == 1) for x in np.ravel(frames)]
        file.writeframes(b"".join(step.to_bytes(width, "little", signed=width > 1) for step in steps))
    return path


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_sound_is_mixed_to_mono_and_fitted(tmp_path, width):
    path = write_sound(tmp_path / "x.wav", [[0.5, 0], [-1, -0.5], [0.25, 0.25]], width, channels=2)
    assert read(path, (4,)).tolist() == [0.25, -0.75, 0.25, 0]
    assert read(path, (1, 2), np.int16).tolist() == [[8192, -24576]]
    assert read(path, (None, None)).shape == (1, 3)


def write_riff(path, encoding, samples, extensible=False, size=None):
    width, data = samples.itemsize, samples.tobytes()
    header = struct.pack("<HHIIHH", 0xFFFE if extensible else encoding, 1, 8000, 8000 * width, width, 8 * width)
    header += struct.pack("<HHIH14x", 22, 8 * width, 4, encoding) if extensible else b""
    chunks = [
        (b"fmt ", len(header), header),
        (b"LIST", 3, b"odd\0"),
        (b"data", len(data) if size is None else size, data),
    ]
    body = b"WAVE" + b"".join(struct.pack("<4sI", name, length) + content for name, length, content in chunks)
    path.write_bytes(struct.pack("<4sI", b"RIFF", len(body)) + body)
    return path


@pytest.mark.parametrize("size", [None, 0, 0xFFFFFFFF], ids=["whole", "unfinished", "piped"])
@pytest.mark.parametrize("extensible", [False, True])
@pytest.mark.parametrize(("encoding", "dtype", "scale"), [(3, "<f4", 1), (3, "<f8", 1), (1, "<i2", 2**15)])
def test_sound_as_other_programs_write_it(tmp_path, encoding, dtype, scale, extensible, size):
    samples = (np.array([0.5, -1, 0.25]) * scale).astype(dtype)
    assert read(write_riff(tmp_path / "x.wav", encoding, samples, extensible, size), (None,)).tolist() == [
        0.5,
        -1,
        0.25,
    ]


def test_compressed_sound_is_refused(tmp_path):
    with pytest.raises(InputError, match="8-bit encoding 7"):
        read(write_riff(tmp_path / "x.wav", 7, np.uint8([1, 2])), (None,))


def test_sound_is_resampled(tmp_path):
    def tone(count):
        return np.sin(np.arange(count) * 8 * np.pi / count) / 2

    path = write_sound(tmp_path / "x.wav", tone(80), 2)
    np.testing.assert_allclose(read(path, (None,), sample_rate=16000), tone(160), atol=1e-4)


def test_saved_outputs_read_back(tmp_path):
    outputs = {"file": np.float32([[0.1, 1e-9]]), "../b/c": np.array(True)}
    save_outputs(outputs, [tmp_path / "all.npz"])
    np.testing.assert_equal(dict(np.load(tmp_path / "all.npz")), outputs)
    save_outputs(outputs, [tmp_path / "a.txt", tmp_path / "b.txt"])
    np.testing.assert_array_equal(read(tmp_path / "a.txt", (1, 2)), outputs["file"])
    assert read(tmp_path / "b.txt", (), bool)
    with pytest.raises(OptionError, match="each of the 2 outputs"):
        save_outputs(outputs, [tmp_path / "a.npy"])


@pytest.mark.parametrize(
    ("dtype", "white"), [("float32", 1), ("float32", 255), ("float32", 65535), ("int32", 255), ("int32", 65535)]
)
def test_a_deep_tiff_is_read_in_the_range_that_it_uses(tmp_path, dtype, white):
    shades = np.array([[0, 0.2], [0.6, 0.8]])
    Image.fromarray((shades * white).round(3).astype(dtype)).save(tmp_path / "x.tif")
    np.testing.assert_allclose(read(tmp_path / "x.tif", (2, 2)), shades, atol=1e-6)
    colour = read(tmp_path / "x.tif", (2, 2, 4), np.uint8)
    assert colour[1].tolist() == [[153, 153, 153, 255], [204, 204, 204, 255]]


@pytest.mark.parametrize("odd", [-1, 3, 1e6, np.nan])
def test_a_float_image_of_no_usual_range_is_refused(tmp_path, odd):
    Image.fromarray(np.float32([[0, 0.5], [1, odd]])).save(tmp_path / "x.tif")
    with pytest.raises(InputError, match=r"pixels go from .*\.npy"):
        read(tmp_path / "x.tif", (2, 2))


@pytest.mark.parametrize("text", ["1.5;2\n3;4", '"1.5","2"\n"3", "4"', "1.5,2,\n,,\n3,4,", "1.5, 2,\n3, 4"])
def test_a_table_as_spreadsheets_save_it(tmp_path, text):
    (tmp_path / "x.csv").write_text(text)
    assert read(tmp_path / "x.csv", (None,)).tolist() == [1.5, 2, 3, 4]


@pytest.mark.parametrize(("text", "got"), [("1,2,3\n4,,6", ""), ("1,2\n3,", ""), ("1;2\n3,5;4", "3,5")])
def test_a_cell_that_would_shift_the_rest_is_refused(tmp_path, text, got):
    (tmp_path / "x.csv").write_text(text)
    with pytest.raises(InputError, match=f"line 2: .* got '{got}'"):
        read(tmp_path / "x.csv", (None,))
