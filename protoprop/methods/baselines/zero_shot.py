"""A vision-language model as it was published, with a prompt for each pair. Nothing is trained."""

from torch import Tensor, nn

from protoprop.methods.base import Classifier, Features, Model
from protoprop.settings import World
from protoprop.settings.methods import ZeroShotOptions


class ZeroShot(Model):
    settings: ZeroShotOptions
    handles_groups = True

    def build(self) -> None:
        self.project = nn.Identity()

    def embed(self, features: Features) -> Tensor:
        return self.prompts.embed(features)

    def classifier(self, world: World = "closed") -> Classifier:
        return self.prompts.classifier(world)
