"""The built-in backbones, torchvision's ResNet-18 and `small`, are four convolutional stages."""

import itertools

from torch import Tensor, nn
from typing_extensions import override

from protoprop.backbones.base import Backbone, BlockOutput
from protoprop.backbones.weights import State, translate_load_errors
from protoprop.settings import Settings

NAMES = "small", "resnet18"


class StagedBackbone(Backbone):
    """A backbone whose blocks are stages that each take the previous one's feature map.

    Args:
        stages: The stages, in the order in which they run.
        settings: The training's settings.
    """

    def __init__(self, stages: list[nn.Module], settings: Settings) -> None:
        super().__init__(settings, stages)
        self.stages = nn.ModuleList(stages)
        self.frozen = stages[: self.cut]

    @override
    def _run_to_cut(self, images: Tensor) -> list[Tensor]:
        return _run_stages([images], self.frozen, keep=self.outputs_needed_at_cut)

    @override
    def _run_from_cut(self, fixed: list[Tensor]) -> list[BlockOutput]:
        maps = _run_stages(fixed, self.blocks[self.cut :], keep=self.depth)
        return [BlockOutput(feature_map) for feature_map in maps]


def _run_stages(outputs: list[Tensor], stages: list[nn.Module], keep: int) -> list[Tensor]:
    """Run the last of `outputs` through `stages`, and return the last `keep` of all outputs."""
    for stage in stages:
        outputs = [*outputs, stage(outputs[-1])][-keep:]
    return outputs[-keep:]


def build(settings: Settings, state: State | None) -> Backbone:
    """Build one of the built-in backbones.

    Args:
        settings: The settings, whose `backbone` is "small" or "resnet18".
        state: The weights, of which a classifier's are ignored, or None for random weights.

    Returns:
        The backbone, which `build_backbone` goes on to measure and freeze.

    Raises:
        WeightMismatchError: If the weights do not fit the network.
    """
    network, stages = _small() if settings.backbone == "small" else _resnet18()
    if state is not None:
        with translate_load_errors(settings):
            network.load_state_dict(
                {name: tensor for name, tensor in state.items() if not name.startswith("fc.")}
            )
    return StagedBackbone(stages, settings)


def _small() -> tuple[nn.Module, list[nn.Module]]:
    """Return the network `small`, and its stages."""
    stages = nn.ModuleList(
        nn.Sequential(
            nn.Conv2d(in_channels, out_channels, kernel_size=3, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
        )
        for in_channels, out_channels in itertools.pairwise([3, 16, 32, 64, 128])
    )
    return stages, list(stages)


def _resnet18() -> tuple[nn.Module, list[nn.Module]]:
    """Return a ResNet-18 without its classifier, and its stages."""
    from torchvision import models

    resnet = models.resnet18()
    resnet.fc = nn.Identity()
    first = nn.Sequential(resnet.conv1, resnet.bn1, resnet.relu, resnet.maxpool, resnet.layer1)
    return resnet, [first, resnet.layer2, resnet.layer3, resnet.layer4]
