"""Builds the model that the setting `model` names.

The table of the built-in methods is `METHODS`, in `protoprop.settings.methods`.
"""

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
    """Import the class of the method that the settings name.

    Args:
        settings: The training's settings. If they name a user's method, its code is run.

    Returns:
        The subclass of `Model`.
    """
    if settings.plugin:
        return plugins.model_class(settings.plugin)
    module, _, name = settings.method.model.partition(":")
    return getattr(import_module(f"protoprop.methods.{module}"), name)


def build_model(settings: Settings, vocabulary: Vocabulary, image_size: int) -> Model:
    """Build a model that is ready to be trained, with its backbone and any language inputs.

    Args:
        settings: The training's settings.
        vocabulary: The data's labels.
        image_size: The height and width of the input images, in pixels.

    Returns:
        The model, whose initial weights are drawn from torch's global random generator.
    """
    # This comes first, as its errors say best what a backbone lacks.
    label_vectors, prompts = language_inputs(settings, vocabulary)
    backbone = training_backbone(settings, image_size)
    model = instantiate_model(backbone, vocabulary, label_vectors, prompts)
    initialise_lazy_layers(model, image_size)
    return model


def language_inputs(settings: Settings, vocabulary: Vocabulary) -> tuple[Tensor | None, State]:
    """Load the word vectors or text features that a method reads. This may fill the cache.

    Args:
        settings: The training's settings.
        vocabulary: The data's labels.

    Returns:
        The arguments `words` and `prompts` of `Model`. The first has the shape
        (attributes + objects, dim), or is None if the method uses no language. The second is empty
        unless the text tower is the backbone's own.
    """
    if settings.uses_text_features:
        state = text_features.load_text_features(settings, vocabulary)
        prompts = state if "pairs" in state else {}
        return state["words"], prompts
    if settings.uses_word_vectors and settings.word_vectors:
        return torch.tensor(word_vectors.load_word_vectors(settings.word_vectors, vocabulary)), {}
    return None, {}


def instantiate_model(
    backbone: Backbone, vocabulary: Vocabulary, words: Tensor | None, prompts: State
) -> Model:
    """Construct a model from parts that are already loaded, in the channels-last memory format.

    Any lazy layers have no shape yet. `initialise_lazy_layers` or `load_state_dict` gives it.

    Args:
        backbone: The backbone, whose `settings` name the method.
        vocabulary: The data's labels.
        words: The labels' word vectors or text features, or None.
        prompts: The tensors of the zero-shot scorer, or an empty dict.

    Returns:
        The model.

    Raises:
        InputError: A user's method imports a module that is missing.
    """
    settings = backbone.settings
    with plugins.translate_plugin_errors(settings.plugin, catch=ModuleNotFoundError):
        cls = model_class(settings)
        if prompts:
            model = cls(backbone, settings, vocabulary, words, prompts)
        else:  # A user's constructor might not take the last argument.
            model = cls(backbone, settings, vocabulary, words)
    # A tensor with no shape cannot be given a memory format.
    convertible = backbone if _lazy_tensor_names(model) else model
    convertible.to(memory_format=torch.channels_last)
    return model


def _lazy_tensor_names(model: Model) -> list[str]:
    return [name for name, value in model.state_dict(keep_vars=True).items() if is_lazy(value)]


@torch.no_grad()
def initialise_lazy_layers(model: Model, image_size: int) -> None:
    """Give any lazy layers their shapes, which an optimiser needs, by a pass on random images.

    Args:
        model: The model, which is changed in place. One without lazy layers is not run.
        image_size: The height and width of the input images, in pixels.

    Raises:
        InputError: A lazy layer is used neither for scoring nor by a loss.
    """
    if not _lazy_tensor_names(model):
        return
    was_training = {module: module.training for module in model.modules()}
    features, labels = random_batch(model.eval(), image_size)
    model.classifier()(model.embed(features))
    if _lazy_tensor_names(model):  # Only a loss may use the remaining layers.
        model.train().objective(features, labels)
    for module, training in was_training.items():
        module.training = training
    unused = _lazy_tensor_names(model)
    if unused:
        raise InputError(
            f"{unused[0]} belongs to a lazy layer that is never called, so it has no shape. "
            "Give the layer its input's size, or remove it."
        )


@torch.no_grad()
def random_batch(model: Model, image_size: int, images: int = 2) -> tuple[Features, Tensor]:
    """Make up a training batch, from images of random noise.

    Args:
        model: The model whose backbone and vocabulary are used.
        image_size: The height and width of the images, in pixels.
        images: The size of the batch.

    Returns:
        The backbone's features, and labels of shape (images, attribute columns, 1) that cycle
        through each column's training pairs.
    """
    pixels = 255 * torch.rand(images, 3, image_size, image_size)
    vocabulary = model.listed_vocabulary
    labels_by_column = []
    for column in vocabulary.columns:
        seen_pairs = np.flatnonzero(vocabulary.seen[column.pairs]) + column.pairs.start
        labels_by_column.append(np.resize(seen_pairs, (images, 1)))
    labels = torch.tensor(np.stack(labels_by_column, axis=1))
    return model.backbone(model.backbone.fixed_features(pixels)), labels
