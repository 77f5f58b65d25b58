"""Load a trained model and predict with it: `protoprop.load(path).predict(images)`."""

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
from typing_extensions import override

from protoprop.backbones.base import Features
from protoprop.backbones.sources import fetch_text_tower
from protoprop.data import load_image
from protoprop.data.dataset import Split
from protoprop.data.images.transforms import eval_batch_size, to_images
from protoprop.data.vocabulary import AttributeColumn
from protoprop.evaluation import loop as scoring
from protoprop.evaluation.answers import TopAnswers
from protoprop.evaluation.calibration import Calibration, column_label_vectors
from protoprop.evaluation.held_out import ScoresByWorld, held_out_scores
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
from protoprop.model.ranking import find_labels, named_predictions, rank_answers
from protoprop.model.results import Answer, Explanation, Retrieval
from protoprop.model.serialisation import deserialise, read_verified, state_section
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
from protoprop.support.wording import raise_if_any

ImageLike = str | PathLike[str] | Image | NDArray[Any]
Images = ImageLike | Iterable[ImageLike]
Pixels = NDArray[np.uint8]
OnError = Callable[[int, InputError], object]
# A scorer maps the embeddings that `Predictor.embed` returns to an (images, pairs) tensor.
Scorer = Callable[[Sequence[Tensor]], Tensor]


class _Embedded(NamedTuple):
    """This holds each member's embeddings of some images, and which images are in distribution."""

    members: list[Tensor]
    in_distribution: Tensor


class Predictor:
    """A predictor is a trained model with its vocabulary, preprocessing and calibration.

    Get one from `protoprop.load`. The model is an ensemble of one member or more.

    Args:
        card: The model's description, as `config.yaml` holds it.
        weights: The content of `model.safetensors`.
        device: Where the model runs. None takes a GPU if there is one.
        built: The ensemble and the out-of-distribution detector that `weights` hold, if the caller
            has built them already.

    Attributes:
        card: The model's description.
        vocabulary: The attributes, objects and pairs that the model knows.
        view: How an image is framed and resized for the model.
        world: The world that it predicts in by default, "closed" or "open".
        device: Where the model runs.
        ensemble: All of its members.
        model: Its first member.

    Example:
        ```python
        import protoprop

        model = protoprop.load("runs/custom")
        best = model.predict("photo.jpg")[0][0]
        print(best.attribute, best.object, best.probability)
        ```
    """

    def __init__(
        self,
        card: Card,
        weights: bytes,
        device: str | torch.device | None = None,
        built: tuple[Ensemble, OodDetector | None] | None = None,
    ) -> None:
        self.card = card
        self._weights = weights
        self.vocabulary = card.vocabulary
        self.view = card.view
        self.world = card.world
        self.device = torch.device(device or default_device())
        ensemble, self._ood_detector = built or _build(card, weights)
        self.ensemble = ensemble.to(self.device)
        self.model = self.ensemble.models[0]
        self._images_file: Path | None = None  # It is read only if the model is saved again.
        self._joints: dict[World, JointDistribution] = {}
        self._last_embedded: tuple[Split, _Embedded] | None = None

    def biases(self, world: World, new_share: float | None = None) -> dict[str, float]:
        """Return the bias that `predict` adds to unseen pairs' scores, for each attribute column.

        Args:
            world: The world whose calibration is used.
            new_share: The fraction of images that are expected to show an unseen pair. None takes
                the fraction that the calibration expects.

        Returns:
            Each attribute column's bias, by the column's name.

        Raises:
            InputError: `new_share` is not between 0 and 1.
        """
        columns = self.joint(world).vocabulary.columns
        columns_with_unseen = sum(not column.vocabulary.seen.all() for column in columns)
        return {
            name: calibration.bias_at(new_share, columns_with_unseen)
            for name, calibration in self.card.calibration[world].items()
        }

    def fitted_biases(self, world: World) -> dict[str, float]:
        """Return the biases with the best HM on held-out images, as the standard protocol uses.

        Unlike those of `biases`, they are not shifted to an expected fraction of unseen pairs.

        Args:
            world: The world whose calibration is used.

        Returns:
            Each attribute column's bias, by the column's name.
        """
        return {
            name: calibration.bias for name, calibration in self.card.calibration[world].items()
        }

    def with_labels(
        self,
        attributes: Iterable[str] | Mapping[str, Iterable[str]] = (),
        objects: Iterable[str] = (),
    ) -> "Predictor":
        """Return a model that also ranks new labels, from their names alone.

        This needs the text tower that the model was trained with, which is downloaded if it is not
        on this machine.

        Args:
            attributes: The new attributes. With several attribute columns, give a mapping from a
                column's name to its new values.
            objects: The new objects.

        Returns:
            A model that predicts in the open world only and cannot be saved, or this model if no
            label is given. This model is not changed.

        Raises:
            InputError: The model was trained without language, its text tower is not available, or
                a label is empty or already known.

        Example:
            ```python
            model = protoprop.load("runs/custom-language")
            model.with_labels(attributes=["teal"], objects=["kettle"]).predict("photo.jpg")
            ```
        """
        if not isinstance(attributes, str | Mapping):
            attributes = list(attributes)
        objects = [objects] if isinstance(objects, str) else list(objects)
        if attributes or objects:
            return PredictorWithNewLabels(self, attributes, objects)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as its files, to be built on a CPU: a cluster's driver may have no GPU."""
        return Predictor, (self.card, self._weights, "cpu")

    @property
    def stored(self) -> StoredModel:
        """The model as its files hold it."""
        images = self._images_file.read_bytes() if self._images_file else None
        return StoredModel(self.card, self._weights, images)

    def save(self, folder: Path) -> None:
        """Write the model to a folder, from which `protoprop.load` reads it.

        Args:
            folder: It is created if necessary. A model that it holds is replaced atomically.

        Raises:
            InputError: The model has labels that `with_labels` added.
        """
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
        """Return the most probable attribute-object pairs for each image.

        Args:
            images: Paths, PIL images or (height, width, 3) arrays. A single image counts as a list
                of one.
            top: How many pairs to return for each image.
            world: "closed" ranks the pairs that the data lists, and "open" every attribute ×
                object. None takes the model's own world.
            on_error: A function that is called with the position and the error of each unreadable
                image. Without it each such image gives a warning, unless no image can be read.
            new_share: The fraction of images that you expect to show a pair that was never trained
                on. None takes the fraction that the calibration expects.
            min_confidence: The model abstains if its best pair is less probable than this, and on
                out-of-distribution images. With None it never abstains.

        Returns:
            A list for each image, in the order given, with its best pair first. The list is empty
            if the image is unreadable or the model abstained. Its items are `Prediction`s or, with
            several attribute columns, `MultiAttributePrediction`s.

        Raises:
            InputError: An argument is invalid, or no image can be read and `on_error` is None.

        Example:
            ```python
            model = protoprop.load("runs/custom")
            for pairs in model.predict(["one.jpg", "two.jpg"], top=3):
                print([(pair.attribute, pair.object, pair.probability) for pair in pairs])
            ```
        """
        answers = list(self.answers(images, top, world, new_share, min_confidence))
        _report_unreadable([answer.error for answer in answers], on_error)
        return [answer.predictions for answer in answers]

    def answers(
        self,
        images: Images,
        top: int = 1,
        world: World | None = None,
        new_share: float | None = None,
        min_confidence: float | None = None,
    ) -> Iterator[Answer]:
        """Predict as `predict` does, but lazily, with one batch of images in memory at a time.

        Args:
            images: Paths, PIL images or (height, width, 3) arrays. It may be an iterator.
            top: How many pairs to return for each image.
            world: "closed" or "open". None takes the model's own world.
            new_share: The expected fraction of images of unseen pairs, as in `predict`.
            min_confidence: The probability below which the model abstains, as in `predict`.

        Yields:
            An `Answer` for each image, in order. That of an unreadable image holds its error, which
            is neither raised nor warned about.

        Raises:
            InputError: An argument is invalid. This is raised when the iteration starts.

        Example:
            ```python
            model = protoprop.load("runs/custom")
            for answer in model.answers(Path("photos").glob("*.jpg"), min_confidence=0.8):
                print(answer.predictions, answer.abstained, answer.error)
            ```
        """
        _check_arguments(top, world, min_confidence)
        world = world or self.world
        joint = self.joint(world)
        logits = self.logits(world, new_share)
        for errors, embedded in self._read_batches(images):
            blocks = scoring.score_in_blocks(logits, embedded.members, len(joint.ends))
            rankings = (row for block in blocks for row in named_predictions(block, joint, top))
            readable = zip(rankings, embedded.in_distribution.tolist(), strict=True)
            for error in errors:
                if error:
                    yield Answer([], error=error)
                    continue
                pairs, is_in_distribution = next(readable)
                if _is_confident(pairs[0].probability, is_in_distribution, min_confidence):
                    yield Answer(pairs)
                else:
                    yield Answer([], abstained=True)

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
        """Rank images by the probability that they have all of the given labels.

        Args:
            images: The paths, PIL images or (height, width, 3) arrays to search.
            attribute: An attribute, or a mapping from some attribute columns to a value of each.
                None accepts any.
            obj: An object. None accepts any.
            top: The largest number of images to return.
            world: "closed" or "open". None takes the model's own world.
            on_error: A function that is told of each unreadable image, as in `predict`.
            new_share: The expected fraction of images of unseen pairs, as in `predict`.
            min_confidence: Images below this probability, and out-of-distribution images, are left
                out. None leaves out neither.

        Returns:
            The best images, best first, each as its position in `images` and its probability.

        Raises:
            InputError: No label is given, the model does not know one, the world has no such pair,
                another argument is invalid, or no image can be read and `on_error` is None.

        Example:
            ```python
            paths = sorted(Path("photos").glob("*.jpg"))
            for hit in protoprop.load("runs/custom").retrieve(paths, "red", "cube", top=10):
                print(paths[hit.image], hit.probability)
            ```
        """
        _check_arguments(top, world, min_confidence)
        world = world or self.world
        joint = self.joint(world)
        logits = self.logits(world, new_share)
        attribute_indices, object_index = find_labels(joint.vocabulary, attribute, obj)

        errors: list[InputError | None] = []
        log_probabilities: list[float] = []
        in_distribution: list[bool] = []
        for batch_errors, embedded in self._read_batches(images):
            errors += batch_errors
            in_distribution += embedded.in_distribution.tolist()
            for block in scoring.score_in_blocks(logits, embedded.members, len(joint.ends)):
                of_block = joint.log_probability(block, attribute_indices, object_index)
                log_probabilities += of_block.tolist()
        _report_unreadable(errors, on_error)

        readable = [position for position, error in enumerate(errors) if not error]
        rows = zip(readable, log_probabilities, in_distribution, strict=True)
        hits = []
        for position, log_probability, is_in_distribution in sorted(rows, key=lambda row: -row[1]):
            probability = float(np.exp(log_probability))
            if _is_confident(probability, is_in_distribution, min_confidence):
                hits.append(Retrieval(position, probability))
        return hits[:top]

    def embed(self, features: list[Features]) -> list[Tensor]:
        """Turn backbone features into the embeddings that the function from `logits` takes.

        Args:
            features: Each member's features of one batch of images.

        Returns:
            Each member's (images, dim) embeddings.
        """
        return self.ensemble.embed(features)

    def joint(self, world: World) -> JointDistribution:
        """Return the distribution that turns pair logits into whole answers and probabilities.

        Args:
            world: The world whose pairs it covers.

        Returns:
            The distribution, which is built once for each world.
        """
        if world not in self._joints:
            vocabulary = scoring.vocabulary_in_world(self.vocabulary, world)
            self._joints[world] = JointDistribution(vocabulary, self.device)
        return self._joints[world]

    @torch.no_grad()
    def logits(self, world: World, new_share: float | None = None) -> Scorer:
        """Return a function that maps the members' embeddings to calibrated pair logits.

        Args:
            world: The world whose pairs are scored.
            new_share: The expected fraction of images of unseen pairs, as in `predict`.

        Returns:
            A function from what `embed` returns to (images, pairs) logits. With several attribute
            columns, the logit of a whole answer is the sum of its pairs' logits.
        """
        joint = self.joint(world)
        score = self._scorer(world)
        biases = self.biases(world, new_share)
        bias = self._per_pair(
            world, lambda _, column: biases[column.name] * ~column.vocabulary.seen
        )
        temperature = self._per_pair(
            world, lambda fitted, column: np.full(len(column.vocabulary.seen), fitted.temperature)
        )

        def calibrated_logits(embeddings: Sequence[Tensor]) -> Tensor:
            return joint.count_objects_once((score(embeddings) + bias) / temperature)

        return calibrated_logits

    def top_answers(
        self, split: Split, world: World | None = None, new_share: float | None = None
    ) -> TopAnswers:
        """Return what `predict` ranks first for each image of a split, as arrays of indices.

        It reads the caches of decoded images and frozen features, and never abstains.

        Args:
            split: The images.
            world: "closed" or "open". None takes the model's own world.
            new_share: The expected fraction of images of unseen pairs, as in `predict`.

        Returns:
            Each image's labels, their probabilities, and whether it is in distribution.
        """
        world = world or self.world
        embedded = self._embed_split(split)
        joint = self.joint(world)
        logits = self.logits(world, new_share)
        labels, probabilities, marginals = [], [], []
        for block in scoring.score_in_blocks(logits, embedded.members, len(joint.ends)):
            best = rank_answers(block, joint, top=1)
            labels.append(best.labels)
            probabilities.append(best.probabilities)
            marginals.append(best.marginals)
        return TopAnswers(
            torch.cat(labels)[:, 0].numpy(),
            torch.cat(probabilities)[:, 0].numpy(),
            torch.cat(marginals)[:, 0].numpy(),
            embedded.in_distribution.numpy(),
        )

    def evaluate(self, split: Split, world: World = "closed", topk: int = 1) -> Metrics:
        """Compute the standard metrics, such as HM and AUC, by sweeping the bias.

        Args:
            split: A split of the data set that this model was trained on.
            world: "closed" ranks the training pairs and the split's own, and "open" every pair.
            topk: An image counts as correct if its pair is among this many best.

        Returns:
            The metrics, as fractions.
        """
        return scoring.metrics_from_blocks(
            self.scores(split, world), self.vocabulary, split, world, topk
        )

    def held_out(self, split: Split) -> ScoresByWorld:
        """Return the first member's scores on a split, in the form that calibration is fitted on.

        Args:
            split: Labelled images that the member did not train on.

        Returns:
            For each world and attribute column, the scores of each image's true pair and of the
            best wrong pairs.
        """
        embeddings = self._embed_split(split).members[0]
        return held_out_scores(self.model, embeddings, self.vocabulary, split)

    def scores(
        self, split: Split, world: World = "closed", with_plausibility: bool = True
    ) -> Iterator[Tensor]:
        """Return the ensemble's pair scores for a split, before the bias and the temperature.

        Args:
            split: The images.
            world: The world whose pairs are scored.
            with_plausibility: Whether each unseen pair's fitted plausibility is added.

        Returns:
            An iterator over the (images, pairs) scores, a block of rows at a time.
        """
        with torch.no_grad():
            score = self._scorer(world) if with_plausibility else self.ensemble.classifier(world)
        pair_count = len(self.joint(world).ends)
        return scoring.score_in_blocks(score, self._embed_split(split).members, pair_count)

    @torch.no_grad()
    def explain(self, pixels: Pixels) -> Explanation | None:
        """Return how well the images' patches match the attribute and object prototypes.

        It uses the last prototype layers of the first member whose method can explain itself.

        Args:
            pixels: (images, size, size, 3) images, already framed as `view` says.

        Returns:
            The similarity maps and pooled patches, or None if there are no prototypes to show.
        """
        for index, member in enumerate(self.ensemble.models):
            if type(member).explain is Model.explain:
                continue
            fixed = self.ensemble.fixed_features(index, self._image_batch(pixels))
            tensors = member.explain(member.backbone(fixed))
            if not tensors:
                return None
            return Explanation(*(tensor.cpu().numpy() for tensor in tensors))
        return None

    def _scorer(self, world: World) -> Scorer:
        """Return the function that gives the ensemble's pair scores plus their plausibility."""
        classify = self.ensemble.classifier(world)
        label_vectors = self.model.words

        def column_plausibility(calibration: Calibration, column: AttributeColumn) -> Tensor:
            vectors = column_label_vectors(label_vectors, column)
            return calibration.plausibility(column.vocabulary, vectors)

        plausibility = self._per_pair(world, column_plausibility)
        return lambda embeddings: classify(embeddings) + plausibility

    def _per_pair(
        self, world: World, compute: Callable[[Calibration, AttributeColumn], Any]
    ) -> Tensor:
        """Join what `compute` gives for each attribute column's pairs into one (pairs,) tensor."""
        calibrations = self.card.calibration[world]
        columns = self.joint(world).vocabulary.columns
        parts = [torch.as_tensor(compute(calibrations[column.name], column)) for column in columns]
        return torch.cat(parts).float().to(self.device)

    def _image_batch(self, pixels: Pixels) -> Tensor:
        return to_images(torch.tensor(pixels, device=self.device), pixels.shape[1])

    def _read_batches(self, images: Images) -> Iterator[tuple[list[InputError | None], _Embedded]]:
        """Yield for each batch every image's error or None, and the readable images' embeddings."""
        remaining = _iterate_images(images)
        batch_size = eval_batch_size(self.ensemble.largest_size, self.device)
        while sources := list(islice(remaining, batch_size)):
            errors: list[InputError | None] = []
            pixels = []
            for source in sources:
                try:
                    pixels.append(load_image(source, self.view))
                    errors.append(None)
                except InputError as error:
                    errors.append(error.with_traceback(None))
            batches = [self._image_batch(np.stack(pixels))] if pixels else []
            yield errors, self._embed_batches(map(self.ensemble.features, batches))

    @torch.no_grad()
    def _embed_batches(self, batches: Iterable[list[Features]]) -> _Embedded:
        embeddings = []
        in_distribution = [torch.empty(0, dtype=torch.bool)]
        for features in batches:
            embeddings.append(self.embed(features))
            pooled = features[0].pooled
            if self._ood_detector:
                in_distribution.append(self._ood_detector.in_distribution(pooled))
            else:
                in_distribution.append(torch.ones(len(pooled)).bool())
        by_member = [torch.cat(parts) for parts in zip(*embeddings, strict=True)]
        return _Embedded(by_member, torch.cat(in_distribution))

    def _embed_split(self, split: Split) -> _Embedded:
        """Embed a split's images. The last split's result is cached, as it is often reused."""
        if self._last_embedded is None or self._last_embedded[0] is not split:
            embedded = self._embed_batches(self.ensemble.features_of(split, self.view))
            self._last_embedded = split, embedded
        return self._last_embedded[1]


class PredictorWithNewLabels(Predictor):
    """This predictor also ranks labels that it knows only by name; see `Predictor.with_labels`.

    In its vocabulary, the new attributes follow their column's own, and the new objects follow the
    trained ones. It predicts in the open world only.

    Args:
        base: The trained model, whose ensemble it shares.
        attributes: The new attributes, as `Predictor.with_labels` takes them.
        objects: The new objects.
    """

    def __init__(self, base: Predictor, attributes: NewAttributes, objects: Iterable[str]) -> None:
        vars(self).update(vars(base), _joints={}, _last_embedded=None, world="open")
        self._base = base
        self._new_attributes = new_attributes_by_column(base.vocabulary, attributes)
        self._new_objects = checked_new_labels(objects, base.vocabulary.objects)
        self.vocabulary = extended_vocabulary(
            base.vocabulary, self._new_attributes, self._new_objects
        )
        models = base.ensemble.models
        with_text = [
            index for index, model in enumerate(models) if model.settings.uses_text_features
        ]
        if not with_text:
            raise InputError(
                "this model was trained without language, so a name tells it nothing. Search with "
                "--space custom-language, or with --set node_features=text."
            )
        # One member scores the new labels: if possible, one that compares images with prompts.
        self._text_member_index = max(with_text, key=lambda index: models[index].has_prompts)
        self._text_member = models[self._text_member_index]
        self._new_text_features = self._encode_new_labels()

    @override
    def with_labels(self, attributes: NewAttributes = (), objects: Iterable[str] = ()) -> Predictor:
        further = new_attributes_by_column(self.vocabulary, attributes)
        all_attributes = {
            name: earlier + further[name] for name, earlier in self._new_attributes.items()
        }
        all_objects = self._new_objects + checked_new_labels(objects, self.vocabulary.objects)
        return PredictorWithNewLabels(self._base, all_attributes, all_objects)

    @override
    def biases(self, world: World, new_share: float | None = None) -> dict[str, float]:
        # A user who adds labels expects unseen pairs, however few the model's own data had.
        if new_share is None:
            return self.fitted_biases(world)
        return super().biases(world, new_share)

    @override
    def embed(self, features: list[Features]) -> list[Tensor]:
        # Any embedding that is compared with the prompts comes after those of the members.
        zero_shot = []
        if self._text_member.has_prompts:
            zero_shot.append(self._text_member.prompts.embed(features[self._text_member_index]))
        return self._base.embed(features) + zero_shot

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as the base model and the new labels."""
        return PredictorWithNewLabels, (self._base, self._new_attributes, self._new_objects)

    @override
    def save(self, folder: Path) -> None:
        raise InputError("added labels are not stored. Save the model without them.")

    def _encode_new_labels(self) -> list[tuple[Tensor, Tensor]]:
        """Return two tensors of text features for each attribute column.

        For a member with prompts, they are of the new attributes × all objects, and of the old
        attributes × the new objects. Otherwise they are of the new attributes and the new objects.
        """
        member = self._text_member
        user_phrases = self.card.recipe.data.label_phrases
        old_vocabulary = self._base.vocabulary
        try:
            tower = load_text_tower(fetch_text_tower(member.settings)).cpu()
        except InputError as error:
            raise InputError(f"new labels need the model's text tower. {error}") from None
        template = member.settings.prompt
        stored_vectors = member.words
        assert stored_vectors is not None
        objects = [label_phrase(label, user_phrases) for label in self.vocabulary.objects]
        old_object_count = len(old_vocabulary.objects)
        new_objects = objects[old_object_count:]

        # The right tower reproduces the stored vector of the first object.
        first_object = tower.encode(label_prompts(template, [], objects[:1]))
        if first_object @ stored_vectors[-old_object_count].cpu() < 0.999:
            raise InputError(
                "the text tower is not the one that this model was trained with. Restore it."
            )

        def encode(texts: list[str]) -> Tensor:
            return (tower.encode(texts) if texts else stored_vectors[:0]).to(self.device)

        def pair_prompts(attributes: Sequence[str], objects: Sequence[str]) -> list[str]:
            return [prompt_for(template, value, obj) for value in attributes for obj in objects]

        all_attributes = attribute_phrases(self.vocabulary, user_phrases)
        text_features = []
        for old_column, column in zip(old_vocabulary.columns, self.vocabulary.columns, strict=True):
            attributes = all_attributes[column.attributes]
            old_count = len(old_column.vocabulary.attributes)
            old_attributes, new_attributes = attributes[:old_count], attributes[old_count:]
            if member.has_prompts:
                attribute_texts = pair_prompts(new_attributes, objects)
                object_texts = pair_prompts(old_attributes, new_objects)
            else:
                attribute_texts = label_prompts(template, new_attributes, [])
                object_texts = label_prompts(template, [], new_objects)
            text_features.append((encode(attribute_texts), encode(object_texts)))
        load_text_tower.cache_clear()
        return text_features

    @override
    def _scorer(self, world: World) -> Scorer:
        """Return the scorer that gives the probabilities of `join_with_guide`, once calibrated."""
        if world != "open":
            raise InputError("a new label is in no listed pair. Leave out the closed world.")
        member = self._text_member
        base_score = self._base._scorer(world)
        calibrations = self.card.calibration[world]
        zero_shot = member.prompts.classifier(world) if member.has_prompts else None
        old_columns = self._base.joint(world).vocabulary.columns
        new_columns = self.joint(world).vocabulary.columns

        def unseen_bias(column: AttributeColumn, calibration: Calibration) -> Tensor:
            return calibration.bias * torch.tensor(~column.vocabulary.seen, device=self.device)

        def extended_score(embeddings: Sequence[Tensor]) -> Tensor:
            scores = base_score(embeddings[: len(self.card.members)])
            image = embeddings[-1]
            zero_shot_scores = zero_shot(image) if zero_shot else scores
            parts = []
            columns = zip(old_columns, new_columns, self._new_text_features, strict=True)
            for old_column, new_column, (attribute_texts, object_texts) in columns:
                calibration = calibrations[old_column.name]
                grid_shape = len(old_column.vocabulary.attributes), -1
                biased = scores[:, old_column.pairs] + unseen_bias(old_column, calibration)
                logits = biased / calibration.temperature
                trained = logits.log_softmax(dim=1).unflatten(1, grid_shape)
                if zero_shot:
                    guide = extend_grid(
                        zero_shot_scores[:, old_column.pairs].unflatten(1, grid_shape),
                        below=member.prompts.logits(image @ attribute_texts.T),
                        beside=member.prompts.logits(image @ object_texts.T),
                    )
                else:
                    guide = self._extrapolate(trained, old_column, attribute_texts, object_texts)
                joined = join_with_guide(trained, guide).flatten(1)
                # The calibration is undone here, as `logits` applies it again.
                parts.append(
                    calibration.temperature * joined - unseen_bias(new_column, calibration)
                )
            return torch.cat(parts, dim=1)

        return extended_score

    def _extrapolate(
        self, trained: Tensor, column: AttributeColumn, new_attributes: Tensor, new_objects: Tensor
    ) -> Tensor:
        """Return the trained scores, extended to the new labels whose text features are given.

        With no matching image tower, the scores are taken to be linear in the text features.
        """
        label_vectors = self._text_member.words
        assert label_vectors is not None
        attribute_mixtures = label_mixtures(label_vectors[column.attributes], new_attributes)
        object_mixtures = label_mixtures(label_vectors[-trained.shape[2] :], new_objects)
        return attribute_mixtures @ trained @ object_mixtures.T


def _build(card: Card, weights: bytes) -> tuple[Ensemble, OodDetector | None]:
    state = safetensors.torch.load(weights)
    detector_state = state_section(state, ood.PREFIX)
    ensemble = deserialise(state, card.members, card.vocabulary)
    detector = OodDetector(**detector_state) if detector_state else None
    return ensemble, detector


def _check_arguments(top: int, world: World | None, min_confidence: float | None) -> None:
    if top < 1:
        raise InputError(f"top cannot be {top}. Give 1 or more.")
    if world not in (None, *get_args(World)):
        raise InputError(f"world cannot be {world!r}. Use closed or open.")
    if min_confidence is not None and not 0 <= min_confidence <= 1:
        raise InputError(f"min_confidence cannot be {min_confidence}. Give one from 0 to 1.")


def _is_confident(probability: float, in_distribution: bool, min_confidence: float | None) -> bool:
    return min_confidence is None or (in_distribution and probability >= min_confidence)


def _report_unreadable(errors: Sequence[InputError | None], on_error: OnError | None) -> None:
    """Pass each image's error, if it has one, to `on_error`.

    Without `on_error`, warn of each error, or raise them all if no image could be read.
    """
    failures = {position: error for position, error in enumerate(errors) if error}
    if not on_error and len(failures) == len(errors):
        raise_if_any(map(str, failures.values()))
    for position, error in failures.items():
        if on_error:
            on_error(position, error)
        else:
            warnings.warn(f"Image {position} has no answer. {error}", stacklevel=3)


def _iterate_images(images: Any) -> Iterator[Any]:
    """Iterate over a collection of images, or over a single image as if it were a list of one."""
    is_single = (
        isinstance(images, str | bytes | PathLike | Image)
        or not isinstance(images, Iterable)
        or getattr(images, "ndim", 1) in (2, 3)
    )
    collection = [images] if is_single else images
    return (Path(image) if isinstance(image, PathLike) else image for image in collection)


def load(
    path: str | PathLike[str], device: str | torch.device | None = None, *, trust_code: bool = False
) -> Predictor:
    """Load a trained model from its folder.

    This needs neither the training data nor a download.

    Args:
        path: A run folder, its `best/`, or a folder that `protoprop train` wrote.
        device: Where the model runs, such as "cpu". None takes a GPU if there is one.
        trust_code: Whether to allow a model of a user's own method. Such a model holds that
            method's source code, which loading it runs.

    Returns:
        The model, ready to predict.

    Raises:
        InputError: The folder holds no model or a damaged one, the model holds code that is not
            trusted, or the device cannot be used.

    Example:
        ```python
        import protoprop

        model = protoprop.load("runs/custom", device="cpu")
        print(model.predict("photo.jpg", top=3))
        ```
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
    plugin_names = [plugin.name for plugin in card.recipe.settings.plugins]
    require_trust(plugin_names, trust_code, folder / CONFIG_FILE)
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:  # A build of PyTorch without CUDA asserts.
        cause = str(error).splitlines()[0]
        raise InputError(f"device {device!r} cannot be used ({cause}). Give 'cpu'.") from None
    try:
        weights = read_verified(model_file(folder, WEIGHTS_FILE), card.result.get("weights"))
        predictor = Predictor(card, weights, device)
    except (safetensors.SafetensorError, RuntimeError, KeyError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"{folder / WEIGHTS_FILE}: is damaged, or does not fit {CONFIG_FILE} ({cause}). "
            "Copy both files again."
        ) from None
    images_file = model_file(folder, IMAGES_FILE)
    predictor._images_file = images_file.absolute() if images_file.exists() else None
    return predictor
