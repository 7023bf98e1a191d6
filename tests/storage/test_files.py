import os

import pytest

import armlet
from tests.shared import shared_file
from tests.support import dense, onnx_dense


@pytest.mark.parametrize("suffix", [".tflite", ".onnx", ".armlet"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\n\n<!DOCTYPE html>\n<html></html>", "HTML"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (b'{"error": "not found"}', "JSON"),
    ],
)
def test_a_file_that_is_not_a_model_is_named_for_what_it_is(tmp_path, suffix, content, cause):
    path = tmp_path / f"model{suffix}"
    path.write_bytes(content)
    for source in (path, str(path), content):
        with pytest.raises(armlet.ModelError, match=cause):
            armlet.load(source)


@pytest.mark.parametrize("name", ["kws_dscnn_int8.tflite", "mobilenet_v2_qdq.onnx"])
@pytest.mark.parametrize("kept", [0.001, 0.5, 0.99])
def test_a_truncated_download(tmp_path, name, kept):
    data = shared_file(name).read_bytes()
    (tmp_path / name).write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(armlet.ModelError, match=r"is truncated|truncated or|or truncated|be truncated"):
        armlet.load(tmp_path / name, "ref")


def test_paths_that_are_not_files(tmp_path):
    os.mkfifo(tmp_path / "pipe.onnx")
    for name, cause in [("absent.onnx", "No such file"), (".", "a folder"), ("pipe.onnx", "pipe"), ("a\0b", "null")]:
        with pytest.raises(armlet.ModelError, match=cause):
            armlet.load(tmp_path / name)


def test_the_content_decides_the_format(tmp_path):
    data = onnx_dense()[0].SerializeToString()
    (tmp_path / "model.tflite").write_bytes(data)
    for source in (tmp_path / "model.tflite", bytearray(data), memoryview(data)):
        assert armlet.load(source, "ref").inputs[0].shape == (2, 8)


@pytest.mark.parametrize(
    "options",
    [
        {"source": 3},
        {"backends": []},
        {"backends": None},
        {"backends": ["gpu"]},
        {"threads": 0},
        {"threads": 1.5},
        {"target": 3},
        {"limits": 5},
        {"shapes": {"z": (1,)}},
        {"shapes": [(1, 8)]},
        {"shapes": {"x": (-2, 8)}},
        {"queue_size": 0},
        {"workers": "two"},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(armlet.OptionError):
        armlet.load(**{"source": dense()[0]} | options)
