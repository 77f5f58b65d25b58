"""Tries a method on a few made-up images, to find its mistakes before a search does."""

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

_BATCH = 6
_WORD_DIM = 10
_STEPS = 1000


class _Watched:
    """Settings that refuse a method what it has not declared, as a search would not vary that."""

    def __init__(self, settings: Settings, reads: Set[str]) -> None:
        self._settings, self._allowed = settings, reads

    def __getattr__(self, name: str) -> Any:
        if name in METHOD_SETTINGS and name not in self._allowed:
            raise InputError(f"it uses the setting {name}. Add that to its `reads`.")
        return getattr(self._settings, name)


def check_method(settings: Settings, image_size: int, vocabulary: Vocabulary) -> None:
    """Raises an `InputError` that shows the line at fault. It loads no backbone's weights."""
    cls = model_class(settings)
    blaming = partial(plugins.translate_plugin_errors, settings.plugin)
    watched: Any = _Watched(settings, cls.reads)

    def build(seed: int) -> Model:
        torch.manual_seed(seed)
        with blaming(cls.build):
            initialise_lazy_layers(
                model := cls(backbone, watched, vocabulary, *language), image_size
            )
        return model.eval()

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        backbone = build_backbone(replace(settings, adapter="none"), image_size, pretrained=False)
        names = len(vocabulary.attributes) + len(vocabulary.objects)
        language: Any = [torch.randn(names, _WORD_DIM) if settings.uses_words else None]
        if settings.uses_text:
            language = language_inputs(settings, vocabulary)
        model = build(seed=0)
        features, labels = random_batch(model.train(), image_size, _BATCH)
        with blaming(cls.embed), torch.no_grad():
            embeddings = model.eval().embed(features)
            if not isinstance(embeddings, Tensor) or embeddings.shape[:1] != (_BATCH,):
                raise InputError(
                    f"embed gave {_described(embeddings)} for {_BATCH} images. "
                    "Give one tensor with a row an image."
                )
        with blaming(cls.classifier), torch.no_grad():
            _check_classifier(model, embeddings)
        with blaming(cls.losses):
            first, last = (_check_losses(model, features, labels, s) for s in (0, _STEPS - 1))
            if first != last:
                raise InputError(
                    f"losses gave {first} at the first step, and {last} at the last. "
                    "Give the same names in the same order, with weight 0 for one that waits."
                )
        with blaming(cls.build), torch.no_grad():
            _check_storing(model.eval(), build(seed=1), features)


def _check_classifier(model: Model, embeddings: Tensor) -> None:
    for world in get_args(World):
        classify = model.classifier(world)
        if not callable(classify):
            raise InputError(
                f"classifier gave {_described(classify)}. Give a function of the embeddings."
            )
        scores, shape = classify(embeddings), (_BATCH, len(model.pairs(world).attributes))
        if not isinstance(scores, Tensor) or scores.shape != shape:
            raise InputError(
                f"the classifier gave {_described(scores)} in the {world} world, for {shape[0]} "
                f"images and {shape[1]} pairs. Give {shape}, in the order of self.pairs(world)."
            )
        alone = model.classifier(world)(embeddings[:2])
        if not torch.allclose(alone, scores[:2], rtol=1e-2, atol=1e-3, equal_nan=True):
            raise InputError(
                "an image's scores change with the other images, or from call to call. "
                "In evaluation they must depend on that image alone."
            )


def _check_losses(model: Model, features: Features, labels: Tensor, step: int) -> list[str]:
    """Returns their names."""
    model.train().before_step(step, _STEPS)
    losses = model.losses(features, model.targets(labels))
    if not isinstance(losses, dict) or not losses:
        raise InputError(f"losses gave {_described(losses)}. Give a dict of named scalars.")
    terms = []
    for name, entry in losses.items():
        term = entry[1] if isinstance(entry, tuple) and len(entry) == 2 else entry
        if not isinstance(term, Tensor) or term.ndim:
            raise InputError(
                f"the loss {name!r} is {_described(term)}, not a scalar tensor. "
                "Reduce it, as with .mean()."
            )
        if not term.isfinite():
            raise InputError(f"the loss {name!r} is {term.item()} before any training.")
        terms.append(term)
    if not any(term.requires_grad for term in terms):
        raise InputError("no loss depends on a parameter, so nothing would be trained.")
    model.objective(features, labels)["loss"].backward()
    return list(losses)


def _check_storing(model: Model, twin: Model, features: Features) -> None:
    twin.load_state_dict(model.state_dict())
    ours, theirs = (m.classifier()(m.embed(features)) for m in (model, twin))
    if not torch.allclose(ours, theirs, rtol=1e-3, atol=1e-4, equal_nan=True):
        raise InputError(
            "a stored copy would score differently, as some of its state is no parameter or "
            "buffer. Use nn.Parameter, register_buffer, and nn.ModuleList for a list of layers."
        )


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
