"""Encode texts with the frozen text tower of SigLIP or CLIP, using transformers' own classes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from protoprop.backbones.sources import CONFIG, read_json
from protoprop.backbones.transformers_models import create_network, safe_config, silence_warnings
from protoprop.backbones.weights import State, read_weights
from protoprop.support.errors import InputError
from protoprop.support.linear import use_onednn_linear
from protoprop.support.progress import with_progress

_CLASS_NAMES = {"siglip": "SiglipTextModel", "clip": "CLIPTextModel"}
_BATCH_SIZE = 32


class TextTower(nn.Module):
    """The frozen text encoder of a SigLIP or a CLIP model, with its tokenizer.

    Args:
        folder: The model's folder, as `fetch_text_tower` returns it.

    Attributes:
        link: The tensors that compare a text's features with an image's. `scale` and `shift` turn
            a cosine into a logit. For CLIP, `projection` maps the image's features to the text's.

    Raises:
        InputError: If the text tower or the tokenizer cannot be read.
    """

    projection: Tensor | None

    @silence_warnings()
    def __init__(self, folder: Path) -> None:
        super().__init__()
        config = read_json(folder / CONFIG)
        state = read_weights(folder)
        self._family = config["model_type"]
        text_state = {
            name: tensor for name, tensor in state.items() if name.startswith("text_model.")
        }
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )
            text_config = safe_config(config["text_config"], f"{self._family}_text_model")
            network_class = getattr(transformers, _CLASS_NAMES[self._family])
            self.network: Any = create_network(text_config, text_state, network_class)
            self.link: State = {
                "scale": state["logit_scale"].float().exp().view(()),
                "shift": state.get("logit_bias", torch.zeros(1)).float().view(()),
            }
        except Exception as error:  # The library's errors for a bad file share no base class.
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
        """Compute the features of tokenized texts.

        Args:
            inputs: The result of `tokenize`.

        Returns:
            A float32 unit vector for each text, (texts, dim).
        """
        features = self.network(**inputs).pooler_output
        if self.projection is not None:
            features = linear(features, self.projection)
        return normalize(features.float())

    def tokenize(self, texts: Sequence[str]) -> dict[str, Tensor]:
        """Tokenize and pad a batch of texts.

        Args:
            texts: The texts.

        Returns:
            `input_ids` and, if the tokenizer gives one, `attention_mask`. Each is (texts, tokens),
            on the tower's device.

        Raises:
            InputError: If a text has more tokens than the tower takes.
        """
        max_tokens = self.network.config.max_position_embeddings
        for text, ids in zip(texts, self._tokenizer(list(texts)).input_ids, strict=True):
            if len(ids) > max_tokens:
                raise InputError(
                    f"{text!r} is longer than the text tower's {max_tokens} tokens. Shorten it."
                )
        options: Any = {"padding": True}
        if self._family == "siglip":
            # SigLIP pools its last position, and was trained on texts that fill every position.
            options = {"padding": "max_length", "max_length": max_tokens}
        inputs = self._tokenizer(list(texts), return_tensors="pt", **options)
        return {
            name: inputs[name].to(self.network.device)
            for name in ("input_ids", "attention_mask")
            if name in inputs
        }

    @torch.no_grad()
    def encode(self, texts: Sequence[str]) -> Tensor:
        """Compute the features of any number of texts, in batches and without gradients.

        Args:
            texts: The texts, at least one.

        Returns:
            A unit vector for each text, (texts, dim), on the CPU.
        """
        batches = [
            texts[start : start + _BATCH_SIZE] for start in range(0, len(texts), _BATCH_SIZE)
        ]
        features = [
            self(self.tokenize(batch)).cpu()
            for batch in with_progress(batches, "Encoding prompts, in batches")
        ]
        return torch.cat(features)

    def mean_embedding(self, text: str) -> Tensor:
        """Average the input embeddings of a text's tokens, without running the tower.

        Args:
            text: The text, to which no special tokens are added.

        Returns:
            A vector, (width,), on the CPU.
        """
        embedding_table = self.network.get_input_embeddings().weight
        return embedding_table[self._plain_token_ids(text)].mean(dim=0).cpu()

    def token_position(self, before: str) -> int:
        """Return the position in a tokenized prompt of the token that follows some text.

        Args:
            before: The start of the prompt.

        Returns:
            The index of the next token, counting a start token if the tokenizer adds one.
        """
        has_start_token = self._tokenizer("a").input_ids[0] != self._plain_token_ids("a")[0]
        token_count = len(self._plain_token_ids(before.strip()))
        return token_count + 1 if has_start_token else token_count

    def encode_with_embeddings(
        self, text: str, places: Sequence[int], embeddings: Tensor
    ) -> Tensor:
        """Encode a text several times, each time with other embeddings for some of its tokens.

        Args:
            text: The prompt.
            places: The positions of the tokens to replace.
            embeddings: The replacements, (batch, positions, width). Gradients flow back to them.

        Returns:
            A unit vector for each row of `embeddings`, (batch, dim).
        """
        inputs = {
            name: tensor.expand(len(embeddings), -1)
            for name, tensor in self.tokenize([text]).items()
        }
        index = torch.tensor(places, device=embeddings.device)
        hook = self.network.get_input_embeddings().register_forward_hook(
            lambda _layer, _ids, output: output.index_copy(1, index, embeddings)
        )
        with hook:
            return self(inputs)

    def _plain_token_ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False).input_ids
