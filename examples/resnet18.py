"""Build ResNet-18 layer by layer from its PyTorch weights, and classify a photo.

python examples/resnet18.py [PHOTO]
"""

import json
import statistics
import sys
import timeit
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import armlet

SIZE = 224
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def resnet18(weights: dict[str, np.ndarray]) -> armlet.Network:
    """Takes RGB pixels as uint8 [1, 224, 224, 3], and gives the probability of each class."""
    net = armlet.Network()

    def conv_norm(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"].transpose(0, 2, 3, 1)  # PyTorch's channels come first, and armlet's last
        x = net.conv(x, kernel, stride=stride, padding=kernel.shape[1] // 2, name=conv)
        learned = (weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return net.batch_norm(x, *learned, name=norm)

    def residual_block(x, name, stride):
        y = net.relu(conv_norm(x, f"{name}.conv1", f"{name}.bn1", stride))
        y = conv_norm(y, f"{name}.conv2", f"{name}.bn2")
        if stride > 1:
            x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return net.relu(net.add(x, y))

    x = net.cast(net.input("pixels", (1, SIZE, SIZE, 3), np.uint8), np.float32)
    x = net.div(net.sub(x, 255 * MEAN), 255 * STD)
    x = net.relu(conv_norm(x, "conv1", "bn1", stride=2))
    x = net.max_pool(x, 3, stride=2, padding=1)
    for stage, stride in enumerate((1, 2, 2, 2), start=1):
        x = residual_block(x, f"layer{stage}.0", stride)
        x = residual_block(x, f"layer{stage}.1", 1)
    x = net.fully_connected(net.mean(x, (1, 2)), weights["fc.weight"], weights["fc.bias"], name="fc")
    net.output("probabilities", net.softmax(x))
    return net


def main(photo: Path) -> None:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    from armlet.backends.neon.detection import chosen_target, host

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    labels = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())["id2label"]
    model = armlet.load(resnet18(weights), backends=["neon"], cache=True)

    with Image.open(photo) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    pixels = np.asarray(ImageOps.fit(upright, (SIZE, SIZE)))[None]
    (probabilities,) = model.run(pixels)["probabilities"]
    seconds = statistics.median(timeit.repeat(lambda: model.run(pixels), number=1, repeat=20))

    print(f"ResNet-18 on {photo.name}:")
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:8.1%}  {labels[str(index)]}")
    target = chosen_target(model.options)
    print(f"{seconds * 1e3:.1f} ms an inference, on {host().cpu} (threads: {model.options.thread_count})")
    print(f"neon backend, target {target.name} ({target.description})")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "photos" / "cat.png")
