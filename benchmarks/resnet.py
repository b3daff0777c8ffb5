"""The network that the benchmarks and tests share with the client examples."""

from client_examples.python.resnet import ResNet, photograph, pretrained, resnet18, resnet50

__all__ = ["ResNet", "photograph", "pretrained", "resnet18", "resnet50"]
