"""A model as the bytes of a safetensors file.

A trial stores one at each new best, so it leaves out a repository's backbone that is all frozen,
and holds that backbone's digest in its place. `combined` puts the backbone back.

The tensors of an ensemble's further members have a prefix, and a backbone that several have,
at any image sizes, is stored once, with the first of them.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import safetensors.torch
import torch

from protoprop.backbones.build import build_backbone, restore_backbone, stored_state
from protoprop.backbones.weights import State
from protoprop.data.vocabulary import Vocabulary
from protoprop.methods.base import Model
from protoprop.methods.registry import instantiate_model
from protoprop.model.card import Member
from protoprop.model.ensemble import Ensemble, backbone_owners
from protoprop.settings import Settings
from protoprop.support.errors import InputError
from protoprop.support.hashing import sha256_hex

_BACKBONE = "backbone."
_LEFT_OUT = "backbone_digest"

# The tensors of frozen, pretrained backbones, by the digest that a trial stores in their place.
Backbones = Mapping[str, State]


def serialise(model: Model) -> bytes:
    backbone, settings = model.backbone, model.settings
    # Copies, as safetensors refuses a layer that a method holds under two names.
    state = {k: v.clone() for k, v in without_backbone(model.state_dict()).items()}
    if not (backbone.is_frozen and settings.from_repository) or settings.weights == "none":
        return to_bytes(state | _prefixed(stored_state(backbone)))
    digest = torch.tensor(list(bytes.fromhex(backbone.fixed_digest)), dtype=torch.uint8)
    return to_bytes(state | {_LEFT_OUT: digest})


def left_out_digest(weights: bytes) -> str | None:
    """Return the digest of the backbone that a trial's file leaves out, if it leaves one out."""
    return _digest_in(safetensors.torch.load(weights))


def combined(members: Sequence[tuple[Settings, bytes]], backbones: Backbones) -> State:
    """Return an ensemble's tensors, from what each member's training stored."""
    whole: State = {}
    owners, stored = backbone_owners([settings for settings, _ in members]), set()
    for place, (_, weights) in enumerate(members):
        state = safetensors.torch.load(weights)
        if owners[place] != place:
            state = without_backbone(state)
        elif (digest := _digest_in(state)) and digest not in stored:
            stored.add(digest)
            state |= _prefixed(backbones[digest])
        whole |= {_prefix(place) + name: tensor for name, tensor in state.items()}
    return whole


@torch.random.fork_rng(devices=[])  # building draws weights that are then replaced
def deserialise(whole: State, members: Sequence[Member], vocabulary: Vocabulary) -> Ensemble:
    """Return the ensemble whose tensors `combined` gave."""
    each = [member.recipe.settings for member in members]
    models: list[Model] = []
    holders: dict[str | None, int] = {}
    for place, (settings, owner) in enumerate(zip(each, backbone_owners(each), strict=True)):
        state = part_of(whole, _prefix(place))
        digest = _digest_in(state)
        state.pop(_LEFT_OUT, None)
        if owner == place:
            holder = holders.setdefault(digest, place) if digest else place
            tensors = _part(part_of(whole, _prefix(holder)), _BACKBONE)
            backbone = restore_backbone(settings, members[place].recipe.image_size, tensors)
            if holder != place:  # the two then share their memory
                theirs = dict(models[holder].backbone.named_parameters())
                backbone.load_state_dict(theirs, strict=False, assign=True)
        else:
            backbone = models[owner].backbone.shared(settings)
        prompts = _part(state, "prompts.") if settings.uses_text else {}
        models.append(model := instantiate_model(backbone, vocabulary, state.get("words"), prompts))
        model.load_state_dict(without_backbone(state) | backbone.state_dict(prefix=_BACKBONE))
    return Ensemble(models, [member.weight for member in members]).eval()


def _digest_in(state: State, prefix: str = "") -> str | None:
    digest = state.get(prefix + _LEFT_OUT)
    return None if digest is None else digest.numpy().tobytes().hex()


def part_of(whole: State, prefix: str) -> State:
    """A prefix ends in a colon, which no tensor's own name has."""
    return {k[len(prefix) :]: t for k, t in whole.items() if k.rpartition(":")[0] == prefix[:-1]}


def _prefix(member: int) -> str:
    return f"member{member}:" if member else ""


def to_bytes(state: State) -> bytes:
    return safetensors.torch.save({k: v.cpu().contiguous() for k, v in state.items()})


def read_verified(path: Path, digest: str | None) -> bytes:
    """digest: None for a model of format 1, in which only damage that leaves a NaN is found."""
    weights = path.read_bytes()
    if digest:
        intact = sha256_hex(weights) == digest
    else:
        intact = not any(
            tensor.isnan().any() for tensor in safetensors.torch.load(weights).values()
        )
    if not intact:
        raise InputError(
            f"{path}: is damaged, or belongs to another model. Copy it again. In a run's folder, "
            "the search's own command writes it anew."
        )
    return weights


def published_backbone(
    settings: Settings, image_size: int, digest: str, model_file: Path | None = None
) -> State:
    """Return the tensors of the pretrained backbone that has this digest.

    They come from `model_file` if that holds them, which needs no download.
    """
    with torch.random.fork_rng(devices=[]):
        if model_file and (shared := _backbone_of(model_file, settings, image_size, digest)):
            return shared
        backbone = build_backbone(settings, image_size)
    if backbone.fixed_digest != digest:
        raise InputError(
            f"the pretrained weights of {settings.backbone} are not those that this model was "
            "trained on. Restore them, or start a new search."
        )
    return stored_state(backbone)


def _backbone_of(file: Path, settings: Settings, image_size: int, digest: str) -> State | None:
    try:
        whole = safetensors.torch.load_file(file)
        prefixes = map(_prefix, range(len({name.rpartition(":")[0] for name in whole})))
        # Files before format 4 name no digest, and there the first member's backbone is tried.
        holder = next((p for p in prefixes if _digest_in(whole, p) == digest), None)
        if holder is None and _LEFT_OUT in whole:
            return None
        state = _part(part_of(whole, holder or ""), _BACKBONE)
        same = restore_backbone(settings, image_size, state).fixed_digest == digest
    except (OSError, safetensors.SafetensorError, RuntimeError, KeyError, InputError):
        return None
    return state if same else None


def _part(state: State, prefix: str) -> State:
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}


def without_backbone(state: State) -> State:
    """Return the tensors of a model's head."""
    return {k: v for k, v in state.items() if not k.startswith(_BACKBONE)}


def _prefixed(backbone: State) -> State:
    return {_BACKBONE + name: tensor for name, tensor in backbone.items()}
