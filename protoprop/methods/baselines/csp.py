"""Compositional soft prompting (CSP; Nayak, Yu and Bach 2023), with a learned token per label."""

import copy
from functools import cached_property
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint
from typing_extensions import override

from protoprop.backbones.sources import fetch_text_tower
from protoprop.methods.base import Classifier, Features, Losses, Model, Targets
from protoprop.methods.text_features import load_text_tower, prompt_for
from protoprop.settings import Settings, World
from protoprop.settings.methods import CspOptions

# This many prompts pass the text tower at a time. If there are more, their activations are not
# kept, but are computed again in the backward pass.
_PROMPTS_PER_CHUNK = 128


class CSP(Model):
    """The method `csp`, which is zero-shot scoring with a learned token for each label.

    Both towers are frozen. Each training step passes every seen pair's prompt through the text
    tower. The model stores the prompts' features, so predicting needs no text tower.

    Attributes:
        tokens: The learned token embeddings, (primitives, token width). Each starts as the mean
            of the embeddings of its label's own tokens.
        learned: A copy of `prompts` whose pairs' features are computed from the learned tokens.
        encoded: The value that `tokens` had when `learned` was last computed.
    """

    settings: CspOptions
    _softmax_pairs = "seen"
    encoded: Tensor

    @override
    def build(self) -> None:
        self.project = nn.Identity()
        self.learned = copy.deepcopy(self.prompts)
        self.tokens = nn.Parameter(self.prompts.tokens.clone())
        self.register_buffer("encoded", self.prompts.tokens.clone())
        self.register_state_dict_pre_hook(lambda module, *_: module.refresh_prompts())

    @override
    def embed(self, features: Features) -> Tensor:
        return self.prompts.embed(features)

    @override
    def classifier(self, world: World = "closed") -> Classifier:
        self.refresh_prompts()
        return self.learned.classifier(world)

    @override
    def losses(self, features: Features, targets: Targets) -> Losses:
        """Return the cross-entropy over the seen pairs, with dropout on the attributes' tokens."""
        attribute_count = len(self.vocabulary.attributes)
        attribute_tokens = dropout(self.tokens[:attribute_count], self.settings.csp_dropout)
        tokens = torch.cat([attribute_tokens, self.tokens[attribute_count:]])
        use_bfloat16 = self.settings.precision == "bfloat16"
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=use_bfloat16):
            prompt_features = self._encode(tokens, self._worlds.seen.ends.T)
        scores = self.prompts.logits(self.embed(features) @ prompt_features.T)
        return {"composition": self.pair_loss(scores, targets)}

    @torch.no_grad()
    def refresh_prompts(self) -> None:
        """Compute the features in `learned` again, if the tokens have changed since last time."""
        if not torch.equal(self.tokens, self.encoded):
            token_rows = self.pairs("open").ends.T[self.learned.places]
            self.learned.pairs.copy_(self._encode(self.tokens, token_rows))
            self.encoded.copy_(self.tokens)

    @cached_property
    def _text_tower_folder(self) -> Path:
        return fetch_text_tower(cast(Settings, self.settings))

    def _encode(self, tokens: Tensor, token_rows: Tensor) -> Tensor:
        """Return the text features, (pairs, dim), of prompts that hold learned tokens.

        `token_rows` has the shape (pairs, 2), and indexes each pair's two rows of `tokens`. The
        template is filled with the placeholder word "a" twice, and they replace its embeddings.
        """
        tower = load_text_tower(self._text_tower_folder).to(tokens.device)
        template = self.settings.prompt
        positions = []
        for field in "{attribute}", "{object}":
            text_before = template.partition(field)[0]
            positions.append(tower.token_position(prompt_for(text_before, "a", "a")))

        def run_tower(embeddings: Tensor) -> Tensor:
            return tower.encode_with_embeddings(
                prompt_for(template, "a", "a"), positions, embeddings
            )

        chunks = tokens[token_rows].split(_PROMPTS_PER_CHUNK)
        if len(chunks) > 1 and torch.is_grad_enabled():
            return torch.cat(
                [checkpoint(run_tower, chunk, use_reentrant=False) for chunk in chunks]
            )
        return torch.cat([run_tower(chunk) for chunk in chunks])
