"""Using a trained model: `protoprop.load(path).predict(images)`."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor

from protoprop.backbones.base import Features
from protoprop.backbones.sources import fetch_text_tower
from protoprop.data import load_image
from protoprop.data.dataset import Split
from protoprop.data.images.transforms import eval_batch_size, to_images
from protoprop.data.vocabulary import AttributeColumn
from protoprop.evaluation import loop as scoring
from protoprop.evaluation.answers import TopAnswers
from protoprop.evaluation.calibration import Calibration, column_vectors
from protoprop.evaluation.held_out import Scores, held_out_scores
from protoprop.evaluation.joint import JointDistribution
from protoprop.evaluation.metrics import Metrics
from protoprop.methods.base import Model
from protoprop.methods.text_features import (
    attribute_phrases,
    label_phrase,
    label_prompts,
    load_text_tower,
    prompt_for,
)
from protoprop.model import ood
from protoprop.model.card import Card, read_card
from protoprop.model.ensemble import Ensemble
from protoprop.model.new_labels import (
    NewAttributes,
    checked_new_labels,
    extend_grid,
    extended_vocabulary,
    join_with_guide,
    label_mixtures,
    new_attributes_by_column,
)
from protoprop.model.ood import OodDetector
from protoprop.model.ranking import find_labels, predictions, ranked
from protoprop.model.results import Answer, Explanation, Retrieval
from protoprop.model.serialisation import deserialise, part_of, read_verified
from protoprop.model.stored import (
    CONFIG_FILE,
    IMAGES_FILE,
    WEIGHTS_FILE,
    StoredModel,
    model_file,
    model_folder,
)
from protoprop.settings import World
from protoprop.settings.plugins import require_trust
from protoprop.support.devices import default_device
from protoprop.support.errors import InputError
from protoprop.support.wording import raise_all

ImageLike = str | PathLike[str] | Image | NDArray[Any]
Images = ImageLike | Iterable[ImageLike]
Pixels = NDArray[np.uint8]
OnError = Callable[[int, InputError], object]
Scorer = Callable[[Sequence[Tensor]], Tensor]


class _Embedded(NamedTuple):
    members: list[Tensor]
    in_distribution: Tensor


class Predictor:
    """A trained model with its vocabulary, preprocessing and calibration.

    model: its first member. world: the one that it predicts in by default.
    built: what `weights` hold, if the caller has it at hand.
    """

    def __init__(
        self,
        card: Card,
        weights: bytes,
        device: str | torch.device | None = None,
        built: tuple[Ensemble, OodDetector | None] | None = None,
    ) -> None:
        self.card, self._weights = card, weights
        self.vocabulary, self.view, self.world = card.vocabulary, card.view, card.world
        self.device = torch.device(device or default_device())
        ensemble, self._ood_detector = built or _build(card, weights)
        self.ensemble = ensemble.to(self.device)
        self.model = self.ensemble.models[0]
        self._images_file: Path | None = None  # read only if the model is saved again
        self._joints: dict[World, JointDistribution] = {}
        self._last: tuple[Split, _Embedded] | None = None

    def biases(self, world: World, new_share: float | None = None) -> dict[str, float]:
        """Return for each attribute column the bias that `predict` adds to unseen pairs' scores."""
        count = sum(not g.vocabulary.seen.all() for g in self.joint(world).vocabulary.columns)
        return {
            name: own.bias_at(new_share, count)
            for name, own in self.card.calibration[world].items()
        }

    def fitted_biases(self, world: World) -> dict[str, float]:
        """Return the biases with the best HM on held-out images, for the field's protocol."""
        return {name: own.bias for name, own in self.card.calibration[world].items()}

    def with_labels(
        self,
        attributes: Iterable[str] | Mapping[str, Iterable[str]] = (),
        objects: Iterable[str] = (),
    ) -> "Predictor":
        """A model that also ranks these labels, from their names alone. It needs the text tower.

        attributes: with several groups, a mapping from a group to its new values.
        """
        if not isinstance(attributes, str | Mapping):
            attributes = list(attributes)
        objects = [objects] if isinstance(objects, str) else list(objects)
        return WithLabels(self, attributes, objects) if attributes or objects else self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as its files, to be built on a CPU: a cluster's driver may have no GPU."""
        return Predictor, (self.card, self._weights, "cpu")

    @property
    def stored(self) -> StoredModel:
        """The model as its files hold it."""
        images = self._images_file.read_bytes() if self._images_file else None
        return StoredModel(self.card, self._weights, images)

    def save(self, folder: Path) -> None:
        """Write the model to `folder`, from which `protoprop.load` reads it."""
        self.stored.save(folder)

    def predict(
        self,
        images: Images,
        top: int = 1,
        world: World | None = None,
        on_error: OnError | None = None,
        *,
        new_share: float | None = None,
        min_confidence: float | None = None,
    ) -> list[list[Any]]:
        """For each image, its `top` pairs, best first; none if it is unreadable or abstained on.

        They are `Prediction`s or, with several groups of attributes, `Combination`s.
        images: paths, PIL images or (height, width, 3) arrays; one alone counts as a list of one.
        world: closed ranks the pairs that the data lists, open every attribute × object.
        on_error: gets the position and error of each unreadable image. Without it each is a
        warning, unless no image can be read: that is an error.
        new_share: the share of images that you expect to show a pair that was never trained on.
        min_confidence: it abstains below this probability, and on images unlike any in training.
        """
        answers = list(self.answers(images, top, world, new_share, min_confidence))
        _report({n: a.error for n, a in enumerate(answers) if a.error}, len(answers), on_error)
        return [answer.predictions for answer in answers]

    def answers(
        self,
        images: Images,
        top: int = 1,
        world: World | None = None,
        new_share: float | None = None,
        min_confidence: float | None = None,
    ) -> Iterator[Answer]:
        """`predict` as a stream, which holds one batch of images at a time."""
        world = self._checked(top, world, min_confidence)
        joint, logits = self.joint(world), self.logits(world, new_share)
        for sources, embedded in self._read(images):
            blocks = scoring.in_blocks(logits, embedded.members, len(joint.ends))
            rows = (row for block in blocks for row in predictions(block, joint, top))
            readable = zip(rows, embedded.in_distribution.tolist(), strict=True)
            for error in sources:
                if error:
                    yield Answer([], error=error)
                    continue
                pairs, known = next(readable)
                sure = _is_sure(pairs[0].probability, known, min_confidence)
                yield Answer(pairs if sure else [], abstained=not sure)

    def retrieve(
        self,
        images: Images,
        attribute: str | Mapping[str, str] | None = None,
        obj: str | None = None,
        top: int = 1,
        world: World | None = None,
        on_error: OnError | None = None,
        *,
        new_share: float | None = None,
        min_confidence: float | None = None,
    ) -> list[Retrieval]:
        """The `top` images that have all the labels given, best first.

        attribute: a value, or one for each of some groups.
        """
        world = self._checked(top, world, min_confidence)
        joint, logits = self.joint(world), self.logits(world, new_share)
        wanted, errors, logs, in_distribution = (
            find_labels(joint.vocabulary, attribute, obj),
            [],
            [],
            [],
        )
        for sources, embedded in self._read(images):
            errors += sources
            in_distribution += embedded.in_distribution.tolist()
            for block in scoring.in_blocks(logits, embedded.members, len(joint.ends)):
                logs += joint.log_probability(block, *wanted).tolist()
        _report({n: error for n, error in enumerate(errors) if error}, len(errors), on_error)
        read = [position for position, error in enumerate(errors) if not error]
        rows = sorted(zip(read, logs, in_distribution, strict=True), key=lambda row: -row[1])
        found = ((Retrieval(image, float(np.exp(log))), known) for image, log, known in rows)
        sure = [hit for hit, known in found if _is_sure(hit.probability, known, min_confidence)]
        return sure[:top]

    def embed(self, features: list[Features]) -> list[Tensor]:
        """From each member's features to what `logits` takes."""
        return self.ensemble.embed(features)

    def joint(self, world: World) -> JointDistribution:
        if world not in self._joints:
            self._joints[world] = JointDistribution(
                scoring.in_world(self.vocabulary, world), self.device
            )
        return self._joints[world]

    @torch.no_grad()
    def logits(self, world: World, new_share: float | None = None) -> Scorer:
        """From the members' embeddings to pairs' logits, of which an answer's is the sum."""
        joint, score = self.joint(world), self._scorer(world)
        biases = self.biases(world, new_share)
        bias = self._terms(world, lambda _, g: biases[g.name] * ~g.vocabulary.seen)
        temperature = self._terms(
            world, lambda own, g: np.full(len(g.vocabulary.seen), own.temperature)
        )
        return lambda each: joint.counting_objects_once((score(each) + bias) / temperature)

    def top_answers(
        self, split: Split, world: World | None = None, new_share: float | None = None
    ) -> TopAnswers:
        """What `predict` answers for a split's images, from the caches."""
        world, embedded = world or self.world, self._embed_split(split)
        joint, logits = self.joint(world), self.logits(world, new_share)
        blocks = scoring.in_blocks(logits, embedded.members, len(joint.ends))
        best = [ranked(block, joint, 1)[1:] for block in blocks]
        labels, probability, marginals = (torch.cat(own)[:, 0] for own in zip(*best, strict=True))
        return TopAnswers(
            *(t.numpy() for t in (labels, probability, marginals, embedded.in_distribution))
        )

    def evaluate(self, split: Split, world: World = "closed", topk: int = 1) -> Metrics:
        """The field's metrics, on a split of the data set that this model was trained on."""
        return scoring.measure(self.scores(split, world), self.vocabulary, split, world, topk)

    def held_out(self, split: Split) -> Scores:
        """Its first member's."""
        return held_out_scores(
            self.model, self._embed_split(split).members[0], self.vocabulary, split
        )

    def scores(
        self, split: Split, world: World = "closed", weighted: bool = True
    ) -> Iterator[Tensor]:
        """The images × pairs scores before the bias, a block of rows at a time.

        weighted: with each pair's plausibility.
        """
        with torch.no_grad():
            score = self._scorer(world) if weighted else self.ensemble.classifier(world)
        pairs = len(self.joint(world).ends)
        return scoring.in_blocks(score, self._embed_split(split).members, pairs)

    @torch.no_grad()
    def explain(self, pixels: Pixels) -> Explanation | None:
        """Return what the last prototype layers of the first member that has any see."""
        models = self.ensemble.models
        explainers = (n for n, m in enumerate(models) if type(m).explain is not Model.explain)
        if (member := next(explainers, None)) is None:
            return None
        fixed = self.ensemble.fixed_features(member, self._images(pixels))
        parts = models[member].explain(models[member].backbone(fixed))
        return Explanation(*(part.cpu().numpy() for part in parts)) if parts else None

    def _scorer(self, world: World) -> Scorer:
        classify, words = self.ensemble.classifier(world), self.model.words
        plausibility = self._terms(
            world, lambda own, g: own.plausibility(g.vocabulary, column_vectors(words, g))
        )
        return lambda embeddings: classify(embeddings) + plausibility

    def _terms(self, world: World, of: Callable[[Calibration, AttributeColumn], Any]) -> Tensor:
        """A number for each pair, from its group's calibration."""
        fitted, groups = self.card.calibration[world], self.joint(world).vocabulary.columns
        parts = [torch.as_tensor(of(fitted[group.name], group)) for group in groups]
        return torch.cat(parts).float().to(self.device)

    def _checked(self, top: int, world: World | None, min_confidence: float | None) -> World:
        if top < 1:
            raise InputError(f"top cannot be {top}. Give 1 or more.")
        if world not in (None, *get_args(World)):
            raise InputError(f"world cannot be {world!r}. Use closed or open.")
        if min_confidence is not None and not 0 <= min_confidence <= 1:
            raise InputError(f"min_confidence cannot be {min_confidence}. Give one from 0 to 1.")
        return world or self.world

    def _images(self, pixels: Pixels) -> Tensor:
        return to_images(torch.tensor(pixels, device=self.device), pixels.shape[1])

    def _read(self, images: Images) -> Iterator[tuple[list[InputError | None], _Embedded]]:
        """For each batch: what is wrong with each image, and the embeddings of the others."""
        rest, size = _each(images), eval_batch_size(self.ensemble.largest_size, self.device)
        while sources := list(islice(rest, size)):
            errors: list[InputError | None] = []
            pixels = []
            for source in sources:
                try:
                    pixels.append(load_image(source, self.view))
                    errors.append(None)
                except InputError as error:
                    errors.append(error.with_traceback(None))
            batches = [self._images(np.stack(pixels))] if pixels else []
            yield errors, self._embed(map(self.ensemble.features, batches))

    @torch.no_grad()
    def _embed(self, batches: Iterable[list[Features]]) -> _Embedded:
        parts, in_distribution = [], [torch.empty(0, dtype=torch.bool)]
        for features in batches:
            parts.append(self.embed(features))
            pooled, judge = features[0].pooled, self._ood_detector
            in_distribution.append(
                judge.in_distribution(pooled) if judge else torch.ones(len(pooled)).bool()
            )
        return _Embedded(
            [torch.cat(own) for own in zip(*parts, strict=True)], torch.cat(in_distribution)
        )

    def _embed_split(self, split: Split) -> _Embedded:
        if self._last is None or self._last[0] is not split:
            self._last = split, self._embed(self.ensemble.features_of(split, self.view))
        return self._last[1]


class WithLabels(Predictor):
    """Its vocabulary has the new labels after each group's own, and after the objects."""

    def __init__(self, base: Predictor, attributes: NewAttributes, objects: Iterable[str]) -> None:
        vars(self).update(vars(base), _joints={}, _last=None, world="open")
        self._base, old = base, base.vocabulary
        self._added = (
            new_attributes_by_column(old, attributes),
            checked_new_labels(objects, old.objects),
        )
        self.vocabulary = extended_vocabulary(old, *self._added)
        models = base.ensemble.models
        readers = [place for place, model in enumerate(models) if model.settings.uses_text]
        if not readers:
            raise InputError(
                "this model was trained without language, so a name tells it nothing. Search with "
                "--space custom-language, or with --set node_features=text."
            )
        self._place = max(readers, key=lambda place: models[place].has_prompts)
        self._reader = models[self._place]
        self._encode()

    def with_labels(self, attributes: NewAttributes = (), objects: Iterable[str] = ()) -> Predictor:
        more, (added, earlier) = new_attributes_by_column(self.vocabulary, attributes), self._added
        both = {name: own + more[name] for name, own in added.items()}
        return WithLabels(
            self._base, both, earlier + checked_new_labels(objects, self.vocabulary.objects)
        )

    def biases(self, world: World, new_share: float | None = None) -> dict[str, float]:
        """Whoever adds labels expects new pairs, however few the model's own data had."""
        if new_share is None:
            return self.fitted_biases(world)
        return super().biases(world, new_share)

    def embed(self, features: list[Features]) -> list[Tensor]:
        """After the members', any that the prompts meet."""
        reader = self._reader
        named = [reader.prompts.embed(features[self._place])] if reader.has_prompts else []
        return self._base.embed(features) + named

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as the model without them, and the labels."""
        return WithLabels, (self._base, *self._added)

    def save(self, folder: Path) -> None:
        raise InputError("added labels are not stored. Save the model without them.")

    def _encode(self) -> None:
        """For each group, the features of its new attributes × all objects, and its old × new."""
        reader, names, old = (
            self._reader,
            self.card.recipe.data.label_phrases,
            self._base.vocabulary,
        )
        try:
            tower = load_text_tower(fetch_text_tower(reader.settings)).cpu()
        except InputError as error:
            raise InputError(f"new labels need the model's text tower. {error}") from None
        template, stored = reader.settings.prompt, reader.words
        objects = [label_phrase(label, names) for label in self.vocabulary.objects]
        known = len(old.objects)
        assert stored is not None
        if tower.encode(label_prompts(template, [], objects[:1])) @ stored[-known].cpu() < 0.999:
            raise InputError(
                "the text tower is not the one that this model was trained with. Restore it."
            )

        def encode(texts: list[str]) -> Tensor:
            return (tower.encode(texts) if texts else stored[:0]).to(self.device)

        self._texts, phrases = [], attribute_phrases(self.vocabulary, names)
        for group, whole in zip(old.columns, self.vocabulary.columns, strict=True):
            values = phrases[whole.attributes]
            count = len(group.vocabulary.attributes)
            if reader.has_prompts:
                blocks = (values[count:], objects), (values[:count], objects[known:])
                texts = [
                    [prompt_for(template, a, o) for a in rows for o in own] for rows, own in blocks
                ]
            else:
                texts = [
                    label_prompts(template, values[count:], []),
                    label_prompts(template, [], objects[known:]),
                ]
            self._texts.append(tuple(map(encode, texts)))
        load_text_tower.cache_clear()

    def _scorer(self, world: World) -> Scorer:
        """Return the scorer that gives the probabilities of `join_with_guide`, once calibrated."""
        if world != "open":
            raise InputError("a new label is in no listed pair. Leave out the closed world.")
        base, reader = self._base, self._reader
        score, fitted = base._scorer(world), self.card.calibration[world]
        zero_shot = reader.prompts.classifier(world) if reader.has_prompts else None
        olds, news = (model.joint(world).vocabulary.columns for model in (base, self))

        def unseen(column: AttributeColumn, own: Calibration) -> Tensor:
            return own.bias * torch.tensor(~column.vocabulary.seen, device=self.device)

        def extended(embeddings: Sequence[Tensor]) -> Tensor:
            scores, image, parts = score(embeddings[: len(self.card.members)]), embeddings[-1], []
            named = zero_shot(image) if zero_shot else scores
            for old, new, texts in zip(olds, news, self._texts, strict=True):
                own, shape = fitted[old.name], (len(old.vocabulary.attributes), -1)
                logits = (scores[:, old.pairs] + unseen(old, own)) / own.temperature
                trained = logits.log_softmax(dim=1).unflatten(1, shape)
                if zero_shot:
                    added = [reader.prompts.logits(image @ each.T) for each in texts]
                    guide = extend_grid(named[:, old.pairs].unflatten(1, shape), *added)
                else:
                    guide = self._extrapolated(trained, old, *texts)
                parts.append(
                    own.temperature * join_with_guide(trained, guide).flatten(1) - unseen(new, own)
                )
            return torch.cat(parts, dim=1)

        return extended

    def _extrapolated(
        self, trained: Tensor, column: AttributeColumn, attributes: Tensor, objects: Tensor
    ) -> Tensor:
        """With no matching image tower, scores are taken to be linear in the text features."""
        words = self._reader.words
        assert words is not None
        rows = label_mixtures(words[column.attributes], attributes)
        return rows @ trained @ label_mixtures(words[-trained.shape[2] :], objects).T


def _build(card: Card, weights: bytes) -> tuple[Ensemble, OodDetector | None]:
    state = safetensors.torch.load(weights)
    stored = part_of(state, ood.PREFIX)
    ensemble = deserialise(state, card.members, card.vocabulary)
    return ensemble, OodDetector(**stored) if stored else None


def _is_sure(probability: float, in_distribution: bool, min_confidence: float | None) -> bool:
    return min_confidence is None or (in_distribution and probability >= min_confidence)


def _report(errors: dict[int, InputError], images: int, on_error: OnError | None) -> None:
    if not on_error and len(errors) == images:
        raise_all(map(str, errors.values()))
    for position, error in errors.items():
        if on_error:
            on_error(position, error)
        else:
            warnings.warn(f"Image {position} has no answer. {error}", stacklevel=3)


def _each(images: Any) -> Iterator[Any]:
    single = isinstance(images, str | bytes | PathLike | Image) or not isinstance(images, Iterable)
    found = [images] if single or getattr(images, "ndim", 1) in (2, 3) else images
    return (Path(image) if isinstance(image, PathLike) else image for image in found)


def load(
    path: str | PathLike[str], device: str | torch.device | None = None, *, trust_code: bool = False
) -> Predictor:
    """Opens a run folder, its `best/`, or a folder that `protoprop train` wrote.

    trust_code: allows a model of a researcher's own method, whose code it holds, to run.
    """
    folder = model_folder(path)
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder. Give a run, or its best/ folder.")
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        if not model_file(folder, name).is_file():
            raise InputError(
                f"{folder}: has no {name}. Give a run whose search has ended, or its best/ folder."
            )
    card = read_card(model_file(folder, CONFIG_FILE))
    require_trust([p.name for p in card.recipe.settings.plugins], trust_code, folder / CONFIG_FILE)
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        cause = str(error).splitlines()[0]
        raise InputError(f"device {device!r} cannot be used ({cause}). Give 'cpu'.") from None
    try:
        weights = read_verified(model_file(folder, WEIGHTS_FILE), card.result.get("weights"))
        predictor = Predictor(card, weights, device)
    except (safetensors.SafetensorError, RuntimeError, KeyError) as error:
        raise InputError(
            f"{folder / WEIGHTS_FILE}: is damaged, or does not fit {CONFIG_FILE} "
            f"({' '.join(str(error).split())[:200]}). Copy both files again."
        ) from None
    images = model_file(folder, IMAGES_FILE)
    predictor._images_file = images.absolute() if images.exists() else None
    return predictor
