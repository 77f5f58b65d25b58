"""From the `model` setting to a model."""

from importlib import import_module

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from protoprop.backbones.base import Backbone
from protoprop.backbones.deferred import training_backbone
from protoprop.backbones.weights import State
from protoprop.data.vocabulary import Vocabulary
from protoprop.methods import text_features, word_vectors
from protoprop.methods.base import Features, Model
from protoprop.methods.plugins import loading as plugins
from protoprop.settings import Settings
from protoprop.support.errors import InputError


def model_class(settings: Settings) -> type[Model]:
    if settings.plugin:
        return plugins.model_class(settings.plugin)
    module, _, name = settings.method.model.partition(":")
    return getattr(import_module(f"protoprop.methods.{module}"), name)


def build_model(settings: Settings, vocabulary: Vocabulary, image_size: int) -> Model:
    """A model to be trained."""
    language = language_inputs(settings, vocabulary)  # first, as it says what a backbone lacks
    model = instantiate_model(training_backbone(settings, image_size), vocabulary, *language)
    initialise_lazy_layers(model, image_size)
    return model


def language_inputs(settings: Settings, vocabulary: Vocabulary) -> tuple[Tensor | None, State]:
    """A model's `words`, and the state of its `prompts`."""
    if settings.uses_text:
        state = text_features.load(settings, vocabulary)
        return state["words"], state if "pairs" in state else {}
    if settings.uses_words and settings.word_vectors:
        return torch.tensor(word_vectors.node_features(settings.word_vectors, vocabulary)), {}
    return None, {}


def instantiate_model(
    backbone: Backbone, vocabulary: Vocabulary, words: Tensor | None, prompts: State
) -> Model:
    settings = backbone.settings
    with plugins.translate_plugin_errors(settings.plugin, catch=ModuleNotFoundError):
        model = model_class(settings)(
            backbone, settings, vocabulary, words, *filter(None, [prompts])
        )
    (backbone if _shapeless(model) else model).to(memory_format=torch.channels_last)
    return model


def _shapeless(model: Model) -> list[str]:
    return [name for name, value in model.state_dict(keep_vars=True).items() if is_lazy(value)]


@torch.no_grad()
def initialise_lazy_layers(model: Model, image_size: int) -> None:
    """Runs a method with lazy layers once on random images, as an optimiser needs their shapes."""
    if not _shapeless(model):
        return
    modes = {module: module.training for module in model.modules()}
    features, labels = random_batch(model.eval(), image_size)
    model.classifier()(model.embed(features))
    if _shapeless(model):  # a layer that only a loss uses
        model.train().objective(features, labels)
    for module, mode in modes.items():
        module.training = mode
    if unused := _shapeless(model):
        raise InputError(
            f"{unused[0]} belongs to a lazy layer that is never called, so it has no shape. "
            "Give the layer its input's size, or remove it."
        )


@torch.no_grad()
def random_batch(model: Model, image_size: int, images: int = 2) -> tuple[Features, Tensor]:
    """The features of noise, and labels of training pairs."""
    pixels = 255 * torch.rand(images, 3, image_size, image_size)
    words, groups = model.listed_vocabulary, model.listed_vocabulary.columns
    seen = [np.flatnonzero(words.seen[group.pairs]) + group.pairs.start for group in groups]
    labels = torch.tensor(np.stack([np.resize(own, (images, 1)) for own in seen], axis=1))
    return model.backbone(model.backbone.fixed_features(pixels)), labels
