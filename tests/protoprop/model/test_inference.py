import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import protoprop
from protoprop import InputError
from protoprop.data import View, Vocabulary
from protoprop.evaluation.calibration import Calibration
from protoprop.model.assembly import TrainedModel, benchmark_model, single_model
from protoprop.model.card import Card, Member, Recipe, read_card
from protoprop.training.loop import Trainer
from tests.protoprop.conftest import DATA, TINY


@pytest.fixture(scope="module")
def predictor(shapes):
    trainer = Trainer(protoprop.Settings(**TINY), shapes, DATA)
    return single_model(Recipe(trainer.settings, DATA), shapes, trainer.weights(), {})


@pytest.fixture
def save(make_trainer, shapes, tmp_path):
    def train(**settings):
        trainer = make_trainer(**settings)
        trainer.train_to(2)
        recipe = Recipe(trainer.settings, DATA)
        benchmark_model(TrainedModel(Member(recipe, 2), trainer.weights()), shapes).save(
            tmp_path / "best"
        )
        return trainer.validate()

    return train


@pytest.mark.parametrize("model", ["protoprop", "independent", "cge"])
def test_predictions_from_files_get_the_validation_accuracy(
    save, shapes, tmp_path, word_file, model
):
    validation = save(model=model, word_vectors=word_file)
    (tmp_path / "words.txt").unlink()
    val, words = shapes.val, shapes.vocabulary
    predictor = protoprop.load(tmp_path, "cpu")
    ranked = predictor.predict(map(val.path, range(len(val))), top=24)
    own = set(map(words.pair_name, np.flatnonzero(val.candidate)))  # not the test's unseen pairs
    best = [next(p[:2] for p in answers if p[:2] in own) for answers in ranked]
    right = np.array([p == words.pair_name(y) for p, y in zip(best, val.labels.flat, strict=True)])
    seen = words.seen[val.labels.ravel()]
    assert predictor.biases("closed") == {"attribute": validation.bias}
    assert (right[seen].mean(), right[~seen].mean()) == (validation.hm_seen, validation.hm_unseen)
    assert sum(prediction.probability for prediction in ranked[0]) == pytest.approx(1, abs=1e-5)


def test_any_sequence_of_paths_is_read_alike(predictor, shapes):
    paths = [str(shapes.val.path(index)) for index in (3, 1, 2)]
    column = pd.Series(paths, index=[7, 0, 5])
    forms = column, column.array, np.array(paths), np.array(paths, object), iter(paths), (*paths,)
    assert all(predictor.predict(form) == predictor.predict(paths) for form in forms)
    with pytest.raises(InputError, match="cannot be a DataFrame"):
        predictor.predict(column.to_frame())


def test_an_unreadable_image_costs_its_own_answer_alone(predictor, shapes, tmp_path):
    good = [shapes.val.path(index) for index in range(2)]
    (cut := tmp_path / "cut.png").write_bytes(good[0].read_bytes()[:99])
    images = [cut, good[0], float("nan"), good[1]]
    with pytest.warns(UserWarning) as caught:
        answers = predictor.predict(images)
    assert (answers[::2], answers[1::2]) == ([[], []], predictor.predict(good))
    assert "cut.png" in str(caught[0].message) and "Image 2 " in str(caught[1].message)

    errors = {}
    found = predictor.retrieve(images, "red", "cube", 4, "open", errors.__setitem__)
    assert ({hit.image for hit in found}, errors.keys()) == ({1, 3}, {0, 2})
    with pytest.raises(InputError, match=r"cut\.png"):
        predictor.predict(cut)


def test_paths_images_and_arrays_are_read_alike(predictor, shapes):
    path = shapes.val.path(0)
    with Image.open(path) as image:
        forms = str(path), [path], image, np.asarray(image), np.asarray(image)[None]
        assert all(predictor.predict(form) == predictor.predict(path) for form in forms)
    assert predictor.predict([]) == []


def test_the_best_images_for_a_pair_are_those_most_likely_to_show_it(predictor, shapes):
    files = [shapes.val.path(index) for index in range(0, 760, 38)]
    chances = [
        next(p.probability for p in ranked if p[:2] == ("gray", "cube"))
        for ranked in predictor.predict(files, top=99, world="open")
    ]
    found = predictor.retrieve(files, "gray", "cube", top=3, world="open")
    assert [hit.image for hit in found] == np.argsort(chances)[::-1][:3].tolist()
    with pytest.raises(InputError, match="Did you mean 'cube'"):
        predictor.retrieve(files, "red", "cubes")


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-9], "is damaged"),
        ("model.safetensors", lambda data: data[:-9] + b"123456789", "is damaged"),
        ("config.yaml", lambda data: data.replace(b"dim: 16", b"dim: 8"), "does not fit"),
        ("config.yaml", lambda data: data.replace(b"format: 4", b"format: 5"), "upgrade"),
        ("config.yaml", lambda data: data.partition(b"\nbias:")[0], "it lacks"),
    ],
)
def test_a_damaged_model_is_refused_by_name(predictor, tmp_path, name, damage, cause):
    predictor.save(tmp_path / "best")
    path = tmp_path / "best" / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=cause):
        protoprop.load(tmp_path)


def test_labels_stay_text_in_the_configuration(tmp_path):
    names = tuple(sorted(["007", "1e3", "NA", "null", "no", "4:6", "a: b", "größe", "#1", "x, y"]))
    pairs = np.array([[index, index] for index in range(len(names))])
    vocabulary = Vocabulary(names, names, pairs, pairs[:, 0] % 2 == 0)
    members = (Member(Recipe(protoprop.Settings(), DATA), 1.5, trial=3),)
    members += (Member(Recipe(protoprop.Settings(lr=1e-5), DATA, seed=2), 2, 0.5),)
    fitted = {"closed": Calibration(1e-5), "open": Calibration(2.0, 1.5, 0.4, 1, -1)}
    fitted = {world: {"attribute": own} for world, own in fitted.items()}
    path = tmp_path / "config.yaml"
    path.write_text(Card(members, vocabulary, View(32, "pad"), fitted).to_yaml(), encoding="utf-8")
    card = read_card(path)
    assert (card.members, card.calibration, card.vocabulary.objects) == (members, fitted, names)
    assert np.array_equal(card.vocabulary.seen, vocabulary.seen)
    assert np.array_equal(card.vocabulary.pairs, pairs)


def test_a_bad_device_is_not_blamed_on_the_model(predictor, tmp_path):
    predictor.save(tmp_path)
    with pytest.raises(InputError, match="device 'gpu' cannot be used"):
        protoprop.load(tmp_path, device="gpu")


def test_an_attributes_probability_sums_its_pairs(predictor, shapes):
    (ranked,) = predictor.predict(shapes.val.path(0), top=24)
    for pair in ranked:
        for end in "attribute", "object":
            same = (p.probability for p in ranked if getattr(p, end) == getattr(pair, end))
            assert getattr(pair, f"{end}_probability") == pytest.approx(sum(same), abs=1e-5)
    assert len(pickle.loads(pickle.dumps(ranked[0]))._asdict()) == 6 and len(ranked[0]) == 4


def test_a_higher_new_share_moves_probability_to_unseen_pairs(predictor, shapes):
    def unseen(share):
        (ranked,) = predictor.predict(shapes.val.path(0), top=24, new_share=share)
        return sum(pair.probability for pair in ranked if not pair.seen)

    shares = list(map(unseen, (0, 0.1, 0.9, 1)))
    assert shares == sorted(set(shares)) and shares[::3] == pytest.approx([0, 1], abs=1e-4)
    assert unseen(predictor.card.calibration["closed"]["attribute"].new_share) == pytest.approx(
        unseen(None)
    )
    with pytest.raises(InputError, match="new_share cannot be 10"):
        unseen(10)


def test_answers_are_streamed(predictor, shapes):
    endless = itertools.repeat(shapes.val.path(0))
    assert next(predictor.answers(endless)).predictions[0].probability > 0
