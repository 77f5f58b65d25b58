"""Zero-shot classification by a vision-language model as it was published."""

from torch import Tensor, nn
from typing_extensions import override

from protoprop.methods.base import Classifier, Features, Model
from protoprop.settings import World
from protoprop.settings.methods import ZeroShotOptions


class ZeroShot(Model):
    """The method `zero_shot`, which scores a pair by the cosine of the image and the pair's prompt.

    Nothing is trained.
    """

    settings: ZeroShotOptions
    handles_groups = True

    @override
    def build(self) -> None:
        self.project = nn.Identity()

    @override
    def embed(self, features: Features) -> Tensor:
        return self.prompts.embed(features)

    @override
    def classifier(self, world: World = "closed") -> Classifier:
        return self.prompts.classifier(world)
