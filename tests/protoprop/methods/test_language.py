"""Text towers: zero-shot scores, ProtoProp's correction to them, CSP, and labels added by name."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from torch.testing import assert_close

import protoprop
from protoprop import InputError, Settings
from protoprop.backbones.text_tower import TextTower
from protoprop.data import Vocabulary, open_dataset
from protoprop.data.readers.layouts import read_labels
from protoprop.methods import text_features
from protoprop.methods.prompts import Prompts
from protoprop.methods.registry import build_model
from protoprop.model.assembly import single_model
from protoprop.model.assessment import assess
from protoprop.model.card import Recipe
from protoprop.model.new_labels import join_with_guide
from protoprop.training.loop import Trainer
from tests.protoprop.backbones.repositories import normalised, pictures, published, save_with_text
from tests.protoprop.conftest import DATA, TINY
from tests.protoprop.model.test_export import check_export

SIGLIP = "google/siglip-base-patch16-224"


def grid(attributes, objects):
    pairs = np.indices((len(attributes), len(objects))).reshape(2, -1).T
    return Vocabulary(tuple(attributes), tuple(objects), pairs, np.ones(len(pairs), dtype=bool))


@torch.no_grad()
def scores(model, images):
    features = model.eval().backbone(model.backbone.fixed_features(255 * images))
    return model.classifier("open")(model.embed(features))


def stored(trainer, folder):
    single_model(Recipe(trainer.settings, DATA), trainer.dataset, trainer.weights(), {}).save(
        folder
    )
    return protoprop.load(folder, "cpu")


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_zero_shot_scores_equal_the_librarys(family, tmp_path):
    theirs, tokenizer = save_with_text(family, tmp_path)
    words = replace(
        grid(["Faux.Fur", "X1"], ["Boots.Mid-Calf", "cup"]), label_phrases={"X1": "red"}
    )
    ours = build_model(Settings(model="zero_shot", backbone=str(tmp_path)), words, 48)
    texts = [f"a photo of {a} {o}" for a in ("faux fur", "red") for o in ("boots mid calf", "cup")]
    inputs = tokenizer(texts, padding="max_length", max_length=40, return_tensors="pt")
    expected = theirs(**inputs, pixel_values=normalised(pictures(48))).logits_per_image
    assert_close(scores(ours, pictures(48)), expected, atol=1e-4, rtol=1e-4)


def test_a_value_that_two_columns_share_gets_each_columns_name(tmp_path):
    save_with_text("siglip", tmp_path)
    words = replace(
        grid(["blue", "red", "red", "teal"], ["cup"]), column_sizes={"fill": 2, "ground": 2}
    )
    assert text_features.attribute_phrases(words, {}) == ["blue", "red fill", "red ground", "teal"]
    text_features.require_distinct_features(
        Settings(model="zero_shot", backbone=str(tmp_path)), words
    )


def test_labels_that_the_tokenizer_cannot_tell_apart_are_refused_until_they_are_named(tmp_path):
    save_with_text("siglip", tmp_path)
    settings = Settings(model="zero_shot", backbone=str(tmp_path))
    words = grid(["赤", "青"], ["cup"])
    with pytest.raises(InputError, match="cannot tell '赤' and '青' apart"):
        text_features.require_distinct_features(settings, words)
    text_features.require_distinct_features(
        settings, replace(words, label_phrases={"赤": "red", "青": "blue"})
    )


@pytest.mark.slow
def test_the_published_siglip_scores_as_in_the_library_and_knows_its_colours():
    theirs = hf.AutoModel.from_pretrained(published(SIGLIP), use_kernels=False)
    images = [Image.new("RGB", (224, 224), colour) for colour in ("red", "blue")]
    texts = ["a photo of blue paint", "a photo of red paint"]
    processor = hf.AutoProcessor.from_pretrained(SIGLIP)
    inputs = processor(text=texts, images=images, padding="max_length", return_tensors="pt")
    ours = build_model(
        Settings(model="zero_shot", backbone=SIGLIP), grid(["Blue", "Red"], ["Paint"]), 224
    )
    found = scores(ours, inputs.pixel_values / 2 + 0.5)
    assert_close(found, theirs(**inputs).logits_per_image, atol=2e-3, rtol=1e-3)
    assert found.argmax(dim=1).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("label", "words"),
    [
        ("Shoes.Clogs.and.Mules", "Shoes Clogs and Mules"),
        ("navyBlue_2.5-3", "navy Blue 2.5-3"),
        ("-", "-"),
    ],
)
def test_labels_become_words(label, words):
    assert text_features.label_phrase(label, {}) == words


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "zero_shot"}, f"backbone: small has no text tower.*Set backbone.*{SIGLIP}"),
        (
            {"node_features": "text"},
            f"backbone: small has no text tower.*Set text_encoder.*{SIGLIP}",
        ),
        ({"model": "csp", "prompt": "{attribute} {colour}"}, "It needs {attribute} and {object}"),
    ],
)
def test_what_language_lacks_is_named(make_trainer, settings, message):
    with pytest.raises(InputError, match=message):
        make_trainer(**settings)


def test_zero_shot_needs_both_towers_of_one_model_and_prompts_that_fit(make_trainer, siglip):
    with pytest.raises(InputError, match="both towers of one model"):
        make_trainer(model="zero_shot", text_encoder=siglip["backbone"])
    with pytest.raises(InputError, match="longer than the text tower's 40 tokens"):
        make_trainer(**siglip, model="zero_shot", prompt="very " * 9 + "{attribute} {object}")


@pytest.mark.parametrize(
    "more",
    [
        {},
        {
            "head_weight": 1,
            "similarity": "cosine",
            "graph_activation": "relu",
            "pooling": "token_mean",
            "pooled_blocks": 2,
            "tuned_blocks": 1,
        },
    ],
)
def test_protoprop_starts_at_the_zero_shot_scores_and_is_validated_there(
    make_trainer, siglip, more
):
    plain = make_trainer(**siglip, model="zero_shot")
    trainer = make_trainer(**siglip, node_features="text", lambda_hsic=0, lr=1e-2, **more)
    ours, theirs = (scores(each.model, pictures(32)).log_softmax(1) for each in (trainer, plain))
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    first, untrained = trainer.advance(), plain.advance()
    assert first.epoch == 0 and first.metrics.auc_exact == pytest.approx(
        untrained.metrics.auc_exact, abs=0.01
    )
    trainer.train_to(6)
    assert trainer.validate().best_seen > first.metrics.best_seen + 0.1


def test_text_features_are_computed_once_and_a_large_grid_is_composed(siglip, monkeypatch):
    words, passed = grid([f"a{n}" for n in range(70)], [f"o{n}" for n in range(60)]), []
    kept = np.random.default_rng(0).random(4200) < 0.15
    words = replace(words, pairs=words.pairs[kept], seen=np.arange(kept.sum()) % 5 > 0)
    encode = TextTower.encode
    monkeypatch.setattr(
        TextTower, "encode", lambda self, texts: passed.extend(texts) or encode(self, texts)
    )
    settings = Settings(**siglip, model="zero_shot")
    found = [scores(build_model(settings, words, 32), pictures(32)) for _ in range(2)]
    assert found[0].shape == (2, 4200) and len(passed) == kept.sum() + 130

    trained = replace(words, pairs=words.pairs[words.seen], seen=words.seen[words.seen])
    without = scores(build_model(settings, trained, 32), pictures(32))
    assert_close(without, found[0], atol=1e-4, rtol=0, msg="which unseen pairs are listed shows")


def test_composed_prompts_are_near_those_that_are_sums():
    torch.manual_seed(0)
    parts, whole = torch.randn(20, 64) + 1, grid(range(10), range(10))
    pairs = torch.nn.functional.normalize((parts[:10, None] + parts[10:]).flatten(0, 1))
    kept = torch.rand(100) < 0.5
    state = {
        "words": parts / 11,
        "tokens": parts,
        "scale": torch.tensor(1.0),
        "shift": torch.tensor(0.0),
    }
    state |= {"pairs": pairs[kept], "places": kept.nonzero()[:, 0]}
    listed = replace(whole, pairs=whole.pairs[kept], seen=whole.seen[kept])
    cosines = Prompts(state, listed, slice(None)).classifier("open")(pairs).diagonal()
    assert cosines[kept].min() > 0.9999 and cosines[~kept].min() > 0.99


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_csp_puts_its_tokens_in_the_prompt_and_learns_nothing_else(family, tmp_path):
    save_with_text(family, tmp_path)
    settings = Settings(
        model="csp", backbone=str(tmp_path), prompt="the {object} is {attribute} here"
    )
    model = build_model(settings, grid("bc", "xyz"), 32)  # labels of one token
    assert [name for name, p in model.named_parameters() if p.requires_grad] == ["tokens"]
    assert_close(
        model._encode(model.tokens, model.pairs().ends.T), model.prompts.pairs, atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize("model", ["zero_shot", "csp", "protoprop"])
def test_a_stored_model_needs_the_text_tower_only_for_new_labels(shapes, siglip, tmp_path, model):
    folder = shutil.copytree(siglip["backbone"], tmp_path / "siglip")
    values = TINY | siglip | {"backbone": str(folder), "model": model, "node_features": "text"}
    trainer = Trainer(Settings(**values), shapes, DATA, device=torch.device("cpu"))
    trainer.train_to(1)
    expected = trainer.validate().auc_exact
    stored(trainer, tmp_path / "model")
    shutil.rmtree(folder)
    text_features.load_text_tower.cache_clear()
    predictor = protoprop.load(tmp_path / "model", "cpu")
    assert predictor.evaluate(shapes.val).auc_exact == pytest.approx(expected, abs=1e-3)
    if model == "protoprop":
        check_export(predictor, shapes.val, tmp_path / "model.onnx", "open")
    with pytest.raises(InputError, match="new labels need the model's text tower"):
        predictor.with_labels(objects=["kettle"])
    save_with_text("siglip", folder, seed=1)
    with pytest.raises(InputError, match="not the one that this model was trained with"):
        predictor.with_labels(objects=["kettle"])


def test_added_labels_score_as_if_zero_shot_had_always_had_them(make_trainer, siglip, tmp_path):
    predictor = stored(make_trainer(**siglip, model="zero_shot"), tmp_path)
    plain = {
        world: {"attribute": type(own["attribute"])(0.0)}
        for world, own in predictor.card.calibration.items()
    }
    predictor.card = replace(predictor.card, calibration=plain)
    more = predictor.with_labels(attributes=["teal"]).with_labels(objects=["kettle", "Tea.Pot"])
    words = more.vocabulary
    whole = build_model(predictor.model.settings, grid(words.attributes, words.objects), 32)
    images = (255 * pictures(32)).byte()
    expected = scores(whole, images / 255).softmax(dim=1)
    for row, ranked in zip(
        expected, more.predict(list(images.permute(0, 2, 3, 1).numpy()), top=45), strict=True
    ):
        found = {p[:2]: p.probability for p in ranked}
        assert [found[words.open_world().pair_name(n)] for n in range(45)] == pytest.approx(
            row.tolist(), abs=1e-4
        )


def test_new_labels_take_the_guides_share_and_leave_the_trained_pairs_their_order():
    torch.manual_seed(0)
    trained, guide = torch.randn(4, 12).log_softmax(1).view(4, 3, 4), torch.randn(4, 5, 6)
    joined, shares = (
        join_with_guide(trained, guide).exp(),
        guide.flatten(1).softmax(1).view_as(guide),
    )
    assert_close(joined.sum(dim=(1, 2)), torch.ones(4))
    assert_close(joined[:, :, 4:].sum(dim=1), shares[:, :, 4:].sum(dim=1))
    assert_close(joined[:, 3:].sum(dim=2), shares[:, 3:].sum(dim=2))
    assert_close(joined[:, :3, :4].log().flatten(1).log_softmax(1), trained.flatten(1))


def test_text_nodes_serve_any_backbone_and_evaluate_scores_added_labels(
    make_trainer, siglip, tmp_path
):
    trainer = make_trainer(node_features="text", text_encoder=siglip["backbone"], lambda_hsic=0)
    assert trainer.train_to(1)["loss"] > trainer.train_to(3)["loss"] and trainer.plan[0] > 0
    predictor, labels = stored(trainer, tmp_path), read_labels(DATA)
    rows = [row for row in labels.rows if row.split == "val"]
    labels.rows = [r.from_pair(r.file, (r.pair[0], r.object.replace("cube", "box"))) for r in rows]
    assert assess(predictor, labels).as_dict()["left_out"] > 0
    found = assess(predictor.with_labels(objects=["box"]), labels).as_dict()
    assert (found["left_out"], found["images"], found["world"]) == (0, len(rows), "open")
    with pytest.raises(InputError, match="knows 'Cube' already, as 'cube'"):
        predictor.with_labels(objects=["Cube"])
    with pytest.raises(InputError, match="Leave out the closed world"):
        predictor.with_labels(attributes=["teal"]).predict(
            labels.root / rows[0].file, world="closed"
        )
    with pytest.raises(InputError, match="trained without language"):
        stored(make_trainer(), tmp_path).with_labels(objects=["box"])


def test_words_for_no_label_are_a_warning():
    dataset = open_dataset(replace(DATA, names={"cube": "box", "cub": "bear"}))
    assert (
        dataset.vocabulary.label_phrases["cube"] == "box"
        and "no label here: cub." in dataset.warnings[-1]
    )
