"""Compositional soft prompting (Nayak, Yu and Bach, 2023): each label is one learned token."""

import copy
from functools import cached_property
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

from protoprop.backbones.sources import fetch_text_tower
from protoprop.methods.base import Classifier, Features, Losses, Model, Targets
from protoprop.methods.text_features import load_text_tower, prompt_for
from protoprop.settings import Settings, World
from protoprop.settings.methods import CspOptions

# Prompts that pass the tower at a time. With more than these, their activations are not kept.
_CHUNK = 128


class CSP(Model):
    """learned: the prompts' features for the tokens in `encoded`, so predicting needs no tower."""

    settings: CspOptions
    _softmax_pairs = "seen"
    encoded: Tensor

    def build(self) -> None:
        self.project, self.learned = nn.Identity(), copy.deepcopy(self.prompts)
        self.tokens = nn.Parameter(self.prompts.tokens.clone())
        self.register_buffer("encoded", self.prompts.tokens.clone())
        self.register_state_dict_pre_hook(lambda module, *_: module.refresh())

    def embed(self, features: Features) -> Tensor:
        return self.prompts.embed(features)

    def classifier(self, world: World = "closed") -> Classifier:
        self.refresh()
        return self.learned.classifier(world)

    def losses(self, features: Features, targets: Targets) -> Losses:
        settings, count = self.settings, len(self.vocabulary.attributes)
        tokens = torch.cat(
            [dropout(self.tokens[:count], settings.csp_dropout), self.tokens[count:]]
        )
        halved = settings.precision == "bfloat16"
        with torch.autocast(tokens.device.type, torch.bfloat16, halved):
            prompts = self._encode(tokens, self._worlds.seen.ends.T)
        scores = self.prompts.logits(self.embed(features) @ prompts.T)
        return {"composition": self.pair_loss(scores, targets)}

    @torch.no_grad()
    def refresh(self) -> None:
        if not torch.equal(self.tokens, self.encoded):
            ends = self.pairs("open").ends.T[self.learned.places]
            self.learned.pairs.copy_(self._encode(self.tokens, ends))
            self.encoded.copy_(self.tokens)

    @cached_property
    def _folder(self) -> Path:
        return fetch_text_tower(cast(Settings, self.settings))

    def _encode(self, tokens: Tensor, ends: Tensor) -> Tensor:
        """ends: (pairs, 2) rows of `tokens`. They take the place of the word "a" in the prompt."""
        tower, template = load_text_tower(self._folder).to(tokens.device), self.settings.prompt
        starts = (template.partition(field)[0] for field in ("{attribute}", "{object}"))
        places = [tower.position(prompt_for(start, "a", "a")) for start in starts]

        def run(embeddings: Tensor) -> Tensor:
            return tower.with_embeddings(prompt_for(template, "a", "a"), places, embeddings)

        chunks = tokens[ends].split(_CHUNK)
        if len(chunks) > 1 and torch.is_grad_enabled():
            return torch.cat([checkpoint(run, chunk, use_reentrant=False) for chunk in chunks])
        return torch.cat(list(map(run, chunks)))
