"""The chart that `armlet bench --chart` draws."""

from armlet.tools.chart import draw_ratios


def test_a_chart_names_each_bar_and_its_ratio(tmp_path):
    draw_ratios({"a$b$<.onnx": 2.04, "c.tflite": 0.5}, "title", "speed", tmp_path / "chart.svg")
    drawn = (tmp_path / "chart.svg").read_text()
    assert all(f">{text}</text>" in drawn for text in ("a$b$&lt;.onnx", "2.0x", "c.tflite", "0.5x"))
