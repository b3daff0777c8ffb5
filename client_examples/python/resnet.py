"""ResNet-18 and ResNet-50 with the state-dict keys of timm and torchvision, and a photograph."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

HUB_MODEL = "timm/resnet50.a1_in1k"
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Sequential | None:
    if stride == 1 and inputs == outputs:
        return None
    return nn.Sequential(_convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    expansion = 1

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1 = _convolution(inputs, width, 3, stride)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _convolution(width, width, 3)
        self.bn2 = nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = _shortcut(inputs, width, stride)

    def forward(self, x: Tensor) -> Tensor:
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        identity = x if self.downsample is None else self.downsample(x)
        out += identity
        result: Tensor = self.relu(out)
        return result


class Bottleneck(nn.Module):
    expansion = 4

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        outputs = width * self.expansion
        self.conv1 = _convolution(inputs, width, 1)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _convolution(width, width, 3, stride)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = _convolution(width, outputs, 1)
        self.bn3 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.relu(self.bn2(self.conv2(out)))
        out = self.bn3(self.conv3(out))
        identity = x if self.downsample is None else self.downsample(x)
        out += identity
        result: Tensor = self.relu(out)
        return result


Block = type[BasicBlock] | type[Bottleneck]


def _stage(block: Block, inputs: int, width: int, depth: int, stride: int) -> nn.Sequential:
    rest = (block(width * block.expansion, width, 1) for _ in range(depth - 1))
    return nn.Sequential(block(inputs, width, stride), *rest)


class ResNet(nn.Module):
    def __init__(self, block: Block, depths: tuple[int, int, int, int], classes: int) -> None:
        super().__init__()
        self.conv1 = _convolution(3, 64, 7, stride=2)
        self.bn1 = nn.BatchNorm2d(64)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = _stage(block, 64, 64, depths[0], stride=1)
        self.layer2 = _stage(block, 64 * block.expansion, 128, depths[1], stride=2)
        self.layer3 = _stage(block, 128 * block.expansion, 256, depths[2], stride=2)
        self.layer4 = _stage(block, 256 * block.expansion, 512, depths[3], stride=2)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(512 * block.expansion, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        logits: Tensor = self.fc(torch.flatten(self.avgpool(x), 1))
        return logits


def resnet18(classes: int = 1000) -> ResNet:
    return ResNet(BasicBlock, (2, 2, 2, 2), classes)


def resnet50(classes: int = 1000) -> ResNet:
    return ResNet(Bottleneck, (3, 4, 6, 3), classes)


def pretrained(weights: str | Path = HUB_MODEL) -> ResNet:
    """A ResNet-18 or -50 in f32 and eval mode, from a .safetensors file or a Hugging Face name."""
    from safetensors.torch import load_file

    if not (str(weights).endswith(".safetensors") or Path(weights).is_file()):
        from huggingface_hub import hf_hub_download

        weights = hf_hub_download(str(weights), "model.safetensors")
    state = load_file(weights)
    if "fc.bias" not in state:
        raise ValueError(f"{weights} holds no ResNet with timm's or torchvision's keys")
    architecture = resnet50 if "layer1.0.conv3.weight" in state else resnet18
    model = architecture(len(state["fc.bias"]))
    model.load_state_dict(state)
    return model.eval()


def photograph(path: str | Path | None = None, *, batch: int = 1, side: int = 224) -> Tensor:
    """Normalised square crops, spread evenly across a photograph: (batch, 3, side, side).

    The default is scikit-learn's picture of the Summer Palace in Beijing.
    """
    from PIL import Image

    if path is None:
        from importlib.resources import files

        path = str(files("sklearn.datasets.images") / "china.jpg")
    with Image.open(path) as opened:
        image = opened.convert("RGB")
    zoom = side / (0.875 * min(image.size))  # ImageNet's usual crop
    image = image.resize((round(image.width * zoom), round(image.height * zoom)))
    pixels = (np.asarray(image) / 255 - _IMAGENET_MEAN) / _IMAGENET_DEVIATION
    corners = np.linspace((0, 0), (image.height - side, image.width - side), batch + 2)[1:-1]
    crops = [pixels[top : top + side, left : left + side] for top, left in corners.astype(int)]
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2).float().contiguous()
