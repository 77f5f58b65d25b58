"""Runs a method on a few made-up images, to find its mistakes before a search does."""

from collections.abc import Set
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor

from protoprop.backbones.build import build_backbone
from protoprop.data.vocabulary import Vocabulary
from protoprop.methods.base import Features, Model
from protoprop.methods.plugins import loading as plugins
from protoprop.methods.registry import (
    initialise_lazy_layers,
    language_inputs,
    model_class,
    random_batch,
)
from protoprop.settings import METHOD_SETTINGS, Settings, World
from protoprop.support.errors import InputError

_BATCH_SIZE = 6
_WORD_VECTOR_DIM = 10
_STEPS = 1000


class _DeclaredSettingsOnly:
    """A view of the settings that refuses those which the method has not declared.

    A search would not vary such a setting.
    """

    def __init__(self, settings: Settings, reads: Set[str]) -> None:
        self._settings = settings
        self._declared = reads

    def __getattr__(self, name: str) -> Any:
        if name in METHOD_SETTINGS and name not in self._declared:
            raise InputError(f"it uses the setting {name}. Add that to its `reads`.")
        return getattr(self._settings, name)


def check_method(settings: Settings, image_size: int, vocabulary: Vocabulary) -> None:
    """Check that a method keeps the rules of docs/methods.md, by running it on random images.

    It checks the shapes of the embeddings and scores, the losses at the first and the last step,
    and that a copy restored from `state_dict` scores the same. It runs on the CPU, loads no
    pretrained weights into the backbone, and leaves torch's random generator as it was.

    Args:
        settings: The settings to try, which name the method.
        image_size: The height and width of the input images, in pixels.
        vocabulary: The data's labels.

    Raises:
        InputError: The method breaks a rule. For a user's method the message shows the line at
            fault, and any exception that the method raises is reported in this way too.
    """
    cls = model_class(settings)
    blame = partial(plugins.translate_plugin_errors, settings.plugin)
    declared_settings: Any = _DeclaredSettingsOnly(settings, cls.reads)

    def build(seed: int) -> Model:
        torch.manual_seed(seed)
        with blame(cls.build):
            model = cls(backbone, declared_settings, vocabulary, *language_arguments)
            initialise_lazy_layers(model, image_size)
        return model.eval()

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        backbone = build_backbone(replace(settings, adapter="none"), image_size, pretrained=False)
        label_count = len(vocabulary.attributes) + len(vocabulary.objects)
        random_vectors = (
            torch.randn(label_count, _WORD_VECTOR_DIM) if settings.uses_word_vectors else None
        )
        language_arguments: Any = [random_vectors]
        if settings.uses_text_features:
            language_arguments = language_inputs(settings, vocabulary)
        model = build(seed=0)
        features, labels = random_batch(model.train(), image_size, _BATCH_SIZE)
        with blame(cls.embed), torch.no_grad():
            embeddings = model.eval().embed(features)
            if not isinstance(embeddings, Tensor) or embeddings.shape[:1] != (_BATCH_SIZE,):
                raise InputError(
                    f"embed gave {_describe(embeddings)} for {_BATCH_SIZE} images. "
                    "Give one tensor with one row per image."
                )
        with blame(cls.classifier), torch.no_grad():
            _check_classifier(model, embeddings)
        if settings.takes_steps:
            with blame(cls.losses):
                first = _check_losses(model, features, labels, step=0)
                last = _check_losses(model, features, labels, step=_STEPS - 1)
                if first != last:
                    raise InputError(
                        f"losses gave {first} at the first step, and {last} at the last. "
                        "Give the same names in the same order, with weight 0 for an inactive loss."
                    )
        with blame(cls.build), torch.no_grad():
            _check_restored_copy(model.eval(), build(seed=1), features)


def _check_classifier(model: Model, embeddings: Tensor) -> None:
    """Check the scores' shape in each world, and that they do not depend on the batch."""
    for world in get_args(World):
        classify = model.classifier(world)
        if not callable(classify):
            raise InputError(
                f"classifier gave {_describe(classify)}. Give a function of the embeddings."
            )
        scores = classify(embeddings)
        shape = (_BATCH_SIZE, len(model.pairs(world).attributes))
        if not isinstance(scores, Tensor) or scores.shape != shape:
            raise InputError(
                f"the classifier gave {_describe(scores)} in the {world} world, for {shape[0]} "
                f"images and {shape[1]} pairs. Give {shape}, in the order of self.pairs(world)."
            )
        in_smaller_batch = model.classifier(world)(embeddings[:2])
        if not torch.allclose(in_smaller_batch, scores[:2], rtol=1e-2, atol=1e-3, equal_nan=True):
            raise InputError(
                "an image's scores change with the other images, or from call to call. "
                "In evaluation they must depend on that image alone."
            )


def _check_losses(model: Model, features: Features, labels: Tensor, step: int) -> list[str]:
    """Check that the losses are finite scalars that can be trained, and return their names."""
    model.train().before_step(step, _STEPS)
    losses = model.losses(features, model.targets(labels))
    if not isinstance(losses, dict) or not losses:
        raise InputError(f"losses gave {_describe(losses)}. Give a dict of named scalars.")
    terms = []
    for name, entry in losses.items():
        term = entry[1] if isinstance(entry, tuple) and len(entry) == 2 else entry
        if not isinstance(term, Tensor) or term.ndim:
            raise InputError(
                f"the loss {name!r} is {_describe(term)}, not a scalar tensor. "
                "Reduce it, as with .mean()."
            )
        if not term.isfinite():
            raise InputError(f"the loss {name!r} is {term.item()} before any training.")
        terms.append(term)
    if not any(term.requires_grad for term in terms):
        raise InputError("no loss depends on a parameter, so nothing would be trained.")
    model.objective(features, labels)["loss"].backward()
    return list(losses)


def _check_restored_copy(model: Model, copy: Model, features: Features) -> None:
    """Check that a copy built on another seed scores the same once it has the model's state."""
    copy.load_state_dict(model.state_dict())
    scores = model.classifier()(model.embed(features))
    restored_scores = copy.classifier()(copy.embed(features))
    if not torch.allclose(scores, restored_scores, rtol=1e-3, atol=1e-4, equal_nan=True):
        raise InputError(
            "a stored copy would score differently, as some of its state is no parameter or "
            "buffer. Use nn.Parameter, register_buffer, and nn.ModuleList for a list of layers."
        )


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
