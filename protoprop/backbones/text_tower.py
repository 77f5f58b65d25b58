"""The text towers of SigLIP and CLIP, frozen, from transformers' own classes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from protoprop.backbones.sources import CONFIG, read_json
from protoprop.backbones.transformers_models import create, plain_config, quietly
from protoprop.backbones.weights import State, read_weights
from protoprop.support.errors import InputError
from protoprop.support.linear import use_onednn_linear
from protoprop.support.progress import with_progress

_CLASSES = {"siglip": "SiglipTextModel", "clip": "CLIPTextModel"}
_BATCH = 32


class TextTower(nn.Module):
    """link: what joins it to the image tower: `scale`, `shift` and any `projection`."""

    projection: Tensor | None

    @quietly()
    def __init__(self, folder: Path) -> None:
        super().__init__()
        config, state = read_json(folder / CONFIG), read_weights(folder)
        self._family = config["model_type"]
        own = {name: tensor for name, tensor in state.items() if name.startswith("text_model.")}
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )
            described = plain_config(config["text_config"], f"{self._family}_text_model")
            self.network: Any = create(
                described, own, getattr(transformers, _CLASSES[self._family])
            )
            self.link: State = {
                "scale": state["logit_scale"].float().exp().view(()),
                "shift": state.get("logit_bias", torch.zeros(1)).float().view(()),
            }
        except Exception as error:  # the library's errors for a bad file share no base class
            raise InputError(
                f"text_encoder: the text tower or the tokenizer in {folder} cannot be read "
                f"({' '.join(str(error).split())[:200]}). Save the whole model and its processor."
            ) from None
        self.register_buffer("projection", None)
        if self._family == "clip":
            self.projection = state["text_projection.weight"].float()
            self.link["projection"] = state["visual_projection.weight"].float()
        use_onednn_linear(self.eval().requires_grad_(False))

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        """Unit vectors, from what `tokenize` gives."""
        pooled = self.network(**inputs).pooler_output
        return normalize(
            (pooled if self.projection is None else linear(pooled, self.projection)).float()
        )

    def tokenize(self, texts: Sequence[str]) -> dict[str, Tensor]:
        """SigLIP pools its last position, and was trained on texts that fill them all."""
        most = self.network.config.max_position_embeddings
        for text, ids in zip(texts, self._tokenizer(list(texts)).input_ids, strict=True):
            if len(ids) > most:
                raise InputError(
                    f"{text!r} is longer than the text tower's {most} tokens. Shorten it."
                )
        padding = {"padding": "max_length", "max_length": most}
        options: Any = padding if self._family == "siglip" else {"padding": True}
        inputs = self._tokenizer(list(texts), return_tensors="pt", **options)
        kept = (name for name in ("input_ids", "attention_mask") if name in inputs)
        return {name: inputs[name].to(self.network.device) for name in kept}

    @torch.no_grad()
    def encode(self, texts: Sequence[str]) -> Tensor:
        batches = [texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH)]
        parts = with_progress(batches, "Encoding prompts, in batches")
        return torch.cat([self(self.tokenize(part)).cpu() for part in parts])

    def mean_embedding(self, text: str) -> Tensor:
        """Of its tokens."""
        return self.network.get_input_embeddings().weight[self._bare(text)].mean(dim=0).cpu()

    def position(self, before: str) -> int:
        """Of the token that follows this text."""
        starts_specially = self._tokenizer("a").input_ids[0] != self._bare("a")[0]
        return starts_specially + len(self._bare(before.strip()))

    def with_embeddings(self, text: str, places: Sequence[int], embeddings: Tensor) -> Tensor:
        """The features of `text` with each of (batch, places, width) in place of those tokens."""
        inputs = {k: v.expand(len(embeddings), -1) for k, v in self.tokenize([text]).items()}
        index = torch.tensor(places, device=embeddings.device)
        hook = self.network.get_input_embeddings().register_forward_hook(
            lambda _layer, _ids, output: output.index_copy(1, index, embeddings)
        )
        with hook:
            return self(inputs)

    def _bare(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False).input_ids
