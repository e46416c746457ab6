"""kvferry.conv2d beside autotuned cuDNN, with f16 NHWC in and out."""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from graph_timing import microseconds
from results import save

import kvferry

# Images, channels, side, filters, filter side, stride and groups.
Shape = tuple[int, int, int, int, int, int, int]
SMALL = [(1, 64, 32), (1, 128, 32), (1, 256, 32), (1, 512, 16)]
SMALL += [(4, 128, 32), (4, 256, 32), (4, 512, 16), (8, 256, 32)]
LARGE = [(32, 256, 56), (8, 512, 64)]


def resnet50(images: int) -> list[Shape]:
    """Each distinct convolution of version 1.5."""
    layers = [(3, 224, 64, 7, 2)]
    for channels, side, width, stride in [
        (64, 56, 64, 1),
        (256, 56, 128, 2),
        (512, 28, 256, 2),
        (1024, 14, 512, 2),
    ]:
        after = side // stride
        layers += [(channels, side, width, 1, 1), (width, side, width, 3, stride)]
        layers += [(width, after, 4 * width, 1, 1), (channels, side, 4 * width, 1, stride)]
        layers += [(4 * width, after, width, 1, 1), (width, after, width, 3, 1)]
    return [(images, *layer, 1) for layer in dict.fromkeys(layers)]


def grouped(images: int) -> list[Shape]:
    """Each distinct grouped layer of ResNeXt-50 32x4d, MobileNetV2 and ConvNeXt-T."""
    resnext = [(128, 56, 1), (256, 56, 2), (256, 28, 1), (512, 28, 2), (512, 14, 1)]
    resnext += [(1024, 14, 2), (1024, 7, 1)]
    mobilenet = [(32, 112, 1), (96, 112, 2), (144, 56, 1), (144, 56, 2), (192, 28, 1), (192, 28, 2)]
    mobilenet += [(384, 14, 1), (576, 14, 1), (576, 14, 2), (960, 7, 1)]
    convnext = [(96, 56), (192, 28), (384, 14), (768, 7)]
    return [
        *((images, width, side, width, 3, stride, 32) for width, side, stride in resnext),
        *((images, width, side, width, 3, stride, width) for width, side, stride in mobilenet),
        *((images, width, side, width, 7, 1, width) for width, side in convnext),
    ]


def warm_up() -> None:
    """cuDNN's autotuner can choose badly on a GPU whose clocks are still rising."""
    a = torch.randn(4096, 4096, device="cuda").half()
    for _ in range(100):
        a @ a


def normal(*shape: int) -> Any:
    return torch.randn(shape, device="cuda").half().contiguous(memory_format=torch.channels_last)


def measure(shape: Shape) -> list[float]:
    images, channels, side, filters, taps, stride, groups = shape
    x, w = normal(images, channels, side, side), normal(filters, channels // groups, taps, taps)
    candidates: list[Callable[[], Any]] = [
        lambda: torch.conv2d(x, w, None, stride, taps // 2, groups=groups),
        lambda: kvferry.conv2d(x, w, None, stride, taps // 2, groups=groups),
    ]
    warm_up()
    theirs, ours = (call() for call in candidates)
    if not (ours - theirs).abs().max() < 4e-3 * theirs.abs().max():
        raise SystemExit(f"kvferry disagrees with cuDNN on {shape}")
    return microseconds(candidates, 20)


def main(with_resnet: bool, with_groups: bool, path: Path | None) -> None:
    rows = []
    # A limit of 0 lets the autotuner try every kernel.
    torch.backends.cudnn.benchmark, torch.backends.cudnn.benchmark_limit = True, 0
    groups: dict[str, list[Shape]] = {
        name: [(images, channels, side, channels, 3, 1, 1) for images, channels, side in shapes]
        for name, shapes in [("Small", SMALL), ("Large", LARGE)]
    }
    if with_resnet:
        groups |= {f"ResNet-50 at batch {images}": resnet50(images) for images in (1, 32)}
    if with_groups:
        groups |= {f"Grouped at batch {images}": grouped(images) for images in (1, 32)}
    print(f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}: microseconds")
    for name, shapes in groups.items():
        print("| N, C, side, filters, taps, stride, groups | cuDNN | kvferry | Speed-up |")
        ratios = []
        for shape in shapes:
            theirs, ours = measure(shape)
            ratios.append(theirs / ours)
            images, channels, side, filters, taps, stride, parts = shape
            terms = channels // parts * taps**2
            operations = 2e-6 * images * (side // stride) ** 2 * filters * terms
            case = f"N={images} C={channels}>{filters} {side}px {taps}x{taps}/{stride}"
            case += f" in {parts} groups" if parts > 1 else ""
            for candidate, time in [("cuDNN", theirs), ("kvferry", ours)]:
                rows.append((f"conv2d: {name}", case, candidate, operations / time))
            print(f"| {str(shape)[1:-1]} | {theirs:.1f} | {ours:.1f} | {ratios[-1]:.2f} |")
        mean = statistics.geometric_mean(ratios)
        print(f"{name}: geometric mean {mean:.2f}, least {min(ratios):.2f}\n")
    if path:
        save(path, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resnet", action="store_true", help="add the layers of ResNet-50")
    parser.add_argument("--grouped", action="store_true", help="add grouped and depthwise layers")
    parser.add_argument("--save", type=Path, help="a file for `bench report --peers`")
    arguments = parser.parse_args()
    main(arguments.resnet, arguments.grouped, arguments.save)
