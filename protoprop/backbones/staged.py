"""Convolutional networks of four stages in a row: torchvision's ResNet-18, and `small`."""

import itertools

from torch import Tensor, nn

from protoprop.backbones.base import Backbone, BlockOutput
from protoprop.backbones.weights import State, translate_load_errors
from protoprop.settings import Settings

NAMES = "small", "resnet18"


class StagedBackbone(Backbone):
    def __init__(self, stages: list[nn.Module], settings: Settings) -> None:
        super().__init__(settings, stages)
        self.stages = nn.ModuleList(stages)
        self.frozen = stages[: self.cut]

    def _start(self, images: Tensor) -> list[Tensor]:
        return _chain([images], self.frozen, self.kept_at_cut)

    def _finish(self, fixed: list[Tensor]) -> list[BlockOutput]:
        return [BlockOutput(found) for found in _chain(fixed, self.blocks[self.cut :], self.depth)]


def _chain(outputs: list[Tensor], stages: list[nn.Module], keep: int) -> list[Tensor]:
    """Runs the last of `outputs` through `stages`, and returns the last `keep` of all outputs."""
    for stage in stages:
        outputs = [*outputs, stage(outputs[-1])][-keep:]
    return outputs[-keep:]


def build(settings: Settings, state: State | None) -> Backbone:
    network, stages = _small() if settings.backbone == "small" else _resnet18()
    if state is not None:
        with translate_load_errors(settings):
            network.load_state_dict({k: v for k, v in state.items() if not k.startswith("fc.")})
    return StagedBackbone(stages, settings)


def _small() -> tuple[nn.Module, list[nn.Module]]:
    stages = nn.ModuleList(
        nn.Sequential(nn.Conv2d(a, b, 3, 2, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU(True))
        for a, b in itertools.pairwise([3, 16, 32, 64, 128])
    )
    return stages, list(stages)


def _resnet18() -> tuple[nn.Module, list[nn.Module]]:
    from torchvision import models

    net = models.resnet18()
    net.fc = nn.Identity()
    first = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool, net.layer1)
    return net, [first, net.layer2, net.layer3, net.layer4]
