"""Convert models to and from the content of a safetensors file.

A trial stores its model at each new best validation. To keep that file small, it leaves out a
fully frozen backbone that came from a model repository, and holds the backbone's digest in its
place. `combine_members` puts the backbone back.

In an ensemble's file, the tensors of each member but the first have a prefix such as `member1:`.
A backbone that several members have, at any image sizes, is stored once, with the first of them.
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

_BACKBONE_PREFIX = "backbone."
_DIGEST_KEY = "backbone_digest"

# This maps the digest that a trial stores in place of a frozen backbone to the backbone's tensors.
Backbones = Mapping[str, State]


def serialise(model: Model) -> bytes:
    """Return one model's weights as a trial stores them.

    Args:
        model: The model.

    Returns:
        The content of a safetensors file. A frozen, pretrained backbone from a model repository is
        replaced by its digest.
    """
    backbone = model.backbone
    settings = model.settings
    # The tensors are copied, as safetensors refuses a layer that a method holds under two names.
    state = {name: tensor.clone() for name, tensor in without_backbone(model.state_dict()).items()}
    can_be_fetched = (
        backbone.is_frozen and settings.backbone_is_repository and settings.weights != "none"
    )
    if not can_be_fetched:
        return to_bytes(state | _with_backbone_prefix(stored_state(backbone)))
    digest = torch.tensor(list(bytes.fromhex(backbone.fixed_digest)), dtype=torch.uint8)
    return to_bytes(state | {_DIGEST_KEY: digest})


def left_out_digest(weights: bytes) -> str | None:
    """Return the digest of the frozen backbone that a trial's weights leave out.

    Args:
        weights: What `serialise` returned.

    Returns:
        The digest in hexadecimal, or None if the weights include their backbone.
    """
    return _digest_in(safetensors.torch.load(weights))


def combine_members(members: Sequence[tuple[Settings, bytes]], backbones: Backbones) -> State:
    """Merge the weights that several trainings stored into the tensors of one ensemble.

    Args:
        members: Each member's settings, and its weights as `serialise` returned them.
        backbones: The frozen backbones that those weights leave out, by digest.

    Returns:
        The ensemble's tensors, which include each distinct backbone once.
    """
    ensemble_state: State = {}
    owners = backbone_owners([settings for settings, _ in members])
    included_digests = set()
    for index, (_, weights) in enumerate(members):
        state = safetensors.torch.load(weights)
        if owners[index] != index:
            state = without_backbone(state)
        else:
            digest = _digest_in(state)
            if digest and digest not in included_digests:
                included_digests.add(digest)
                state |= _with_backbone_prefix(backbones[digest])
        ensemble_state |= {_member_prefix(index) + name: tensor for name, tensor in state.items()}
    return ensemble_state


@torch.random.fork_rng(devices=[])  # Building a model draws weights that are then replaced.
def deserialise(
    ensemble_state: State, members: Sequence[Member], vocabulary: Vocabulary
) -> Ensemble:
    """Build an ensemble from its tensors, with no download and no effect on the random state.

    Args:
        ensemble_state: What `combine_members` returned, or the tensors of a `model.safetensors`.
        members: The members' descriptions, in the order of their tensors.
        vocabulary: The labels and pairs that they were trained on.

    Returns:
        The ensemble, on the CPU and in evaluation mode.
    """
    all_settings = [member.recipe.settings for member in members]
    owners = backbone_owners(all_settings)
    models: list[Model] = []
    # A member's owner runs its backbone, and its holder stores the backbone's tensors. They differ
    # if, for example, two members use the same backbone at different image sizes.
    holders: dict[str, int] = {}
    for index, (settings, owner) in enumerate(zip(all_settings, owners, strict=True)):
        state = state_section(ensemble_state, _member_prefix(index))
        digest = _digest_in(state)
        state.pop(_DIGEST_KEY, None)
        if owner == index:
            holder = holders.setdefault(digest, index) if digest else index
            holder_state = state_section(ensemble_state, _member_prefix(holder))
            tensors = _submodule_state(holder_state, _BACKBONE_PREFIX)
            backbone = restore_backbone(settings, members[index].recipe.image_size, tensors)
            if holder != index:  # The two backbones then share their memory.
                shared_parameters = dict(models[holder].backbone.named_parameters())
                backbone.load_state_dict(shared_parameters, strict=False, assign=True)
        else:
            backbone = models[owner].backbone.with_shared_features(settings)
        prompts = _submodule_state(state, "prompts.") if settings.uses_text_features else {}
        model = instantiate_model(backbone, vocabulary, state.get("words"), prompts)
        backbone_state = backbone.state_dict(prefix=_BACKBONE_PREFIX)
        model.load_state_dict(without_backbone(state) | backbone_state)
        models.append(model)
    return Ensemble(models, [member.weight for member in members]).eval()


def _digest_in(state: State, prefix: str = "") -> str | None:
    digest = state.get(prefix + _DIGEST_KEY)
    return None if digest is None else digest.numpy().tobytes().hex()


def state_section(ensemble_state: State, prefix: str) -> State:
    """Return the tensors of one member, or of the out-of-distribution detector.

    Args:
        ensemble_state: All the tensors of a model's file.
        prefix: The section's prefix. It ends in a colon, which no tensor's own name has, or is
            empty for the first member.

    Returns:
        The section's tensors, named without the prefix.
    """
    section = prefix[:-1]
    return {
        name[len(prefix) :]: tensor
        for name, tensor in ensemble_state.items()
        if name.rpartition(":")[0] == section
    }


def _member_prefix(member: int) -> str:
    return f"member{member}:" if member else ""


def to_bytes(state: State) -> bytes:
    """Encode tensors in the safetensors format.

    Args:
        state: The tensors by name, on any device.

    Returns:
        The content of a safetensors file.
    """
    tensors = {name: tensor.cpu().contiguous() for name, tensor in state.items()}
    return safetensors.torch.save(tensors)


def read_verified(path: Path, digest: str | None) -> bytes:
    """Read a weights file, and verify its checksum.

    Args:
        path: The safetensors file.
        digest: Its expected SHA-256 in hexadecimal. It is None for a model of format 1, in which
            only damage that leaves a NaN is detected.

    Returns:
        The file's content.

    Raises:
        InputError: The file is damaged, or belongs to another model.
    """
    weights = path.read_bytes()
    if digest:
        is_intact = sha256_hex(weights) == digest
    else:
        tensors = safetensors.torch.load(weights).values()
        is_intact = not any(tensor.isnan().any() for tensor in tensors)
    if not is_intact:
        raise InputError(
            f"{path}: is damaged, or belongs to another model. Copy it again. In a run's folder, "
            "the search's own command writes it again."
        )
    return weights


def fetch_frozen_backbone(
    settings: Settings, image_size: int, digest: str, model_file: Path | None = None
) -> State:
    """Fetch the tensors of the pretrained backbone that a trial's weights leave out.

    Args:
        settings: The trial's settings, which name the backbone.
        image_size: The image size that it was built for, in pixels.
        digest: The digest that the trial stored in its place.
        model_file: A stored model's weights. If they hold the backbone, it is taken from there,
            which needs no download.

    Returns:
        The backbone's tensors.

    Raises:
        InputError: The pretrained weights are not available, or no longer have this digest.
    """
    with torch.random.fork_rng(devices=[]):
        if model_file:
            state = _backbone_in_file(model_file, settings, image_size, digest)
            if state:
                return state
        backbone = build_backbone(settings, image_size)
    if backbone.fixed_digest != digest:
        raise InputError(
            f"the pretrained weights of {settings.backbone} are not those that this model was "
            "trained on. Restore them, or start a new search."
        )
    return stored_state(backbone)


def _backbone_in_file(file: Path, settings: Settings, image_size: int, digest: str) -> State | None:
    """Return the backbone with this digest from a model's file, or None if that fails."""
    try:
        ensemble_state = safetensors.torch.load_file(file)
        section_count = len({name.rpartition(":")[0] for name in ensemble_state})
        prefixes = map(_member_prefix, range(section_count))
        matching = (prefix for prefix in prefixes if _digest_in(ensemble_state, prefix) == digest)
        holder_prefix = next(matching, None)
        # Files before format 4 name no digest, and there the first member's backbone is tried.
        if holder_prefix is None and _DIGEST_KEY in ensemble_state:
            return None
        holder_state = state_section(ensemble_state, holder_prefix or "")
        state = _submodule_state(holder_state, _BACKBONE_PREFIX)
        is_same = restore_backbone(settings, image_size, state).fixed_digest == digest
    except (OSError, safetensors.SafetensorError, RuntimeError, KeyError, InputError):
        return None
    return state if is_same else None


def _submodule_state(state: State, prefix: str) -> State:
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in state.items()
        if name.startswith(prefix)
    }


def without_backbone(state: State) -> State:
    """Return the tensors of a model's head.

    Args:
        state: One model's `state_dict`.

    Returns:
        All of its tensors but the backbone's.
    """
    return {name: tensor for name, tensor in state.items() if not name.startswith(_BACKBONE_PREFIX)}


def _with_backbone_prefix(backbone: State) -> State:
    return {_BACKBONE_PREFIX + name: tensor for name, tensor in backbone.items()}
