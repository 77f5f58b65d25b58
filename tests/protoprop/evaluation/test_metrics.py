import json
from pathlib import Path

import numpy as np
import pytest
import torch

from protoprop import InputError, evaluate
from protoprop.evaluation.metrics import MetricsAccumulator

# Seeded random scores, and what the field's evaluator (ExplainableML/czsl) returns for them.
CASES = Path(__file__).parents[2] / "fixtures" / "metric-cases"


def test_every_recorded_case_of_the_fields_evaluator_is_matched():
    cases = json.loads((CASES / "expected.json").read_text())
    assert len(cases) == 6
    for name, expected in cases.items():
        case = np.load(CASES / f"{name}.npz")
        published = expected["published"]
        arrays = [case[key] for key in ("scores", "label", "seen", "candidate")]
        metrics = evaluate(*arrays, topk=published.pop("topk"))
        assert {k: getattr(metrics, k) for k in published} == pytest.approx(published, abs=1e-4)
        if "exact" in expected:
            exact = {"hm": metrics.hm_exact, "auc": metrics.auc_exact}
            exact |= {"best_seen": metrics.curve.seen[0], "best_unseen": metrics.curve.unseen[-1]}
            assert exact == pytest.approx(expected["exact"], abs=1e-4)


def random_case(seed):
    rng = np.random.default_rng(seed)
    seen = np.arange(10) < rng.integers(2, 7)
    candidate = np.arange(10) < rng.integers(8, 11)
    labels = np.append(rng.integers(0, 8, 38), [0, 7])
    scores = rng.normal(size=(40, 10)).astype(np.float32)
    scores[np.arange(40), labels] += 1
    return scores, labels, seen, candidate


def accuracies(scores, labels, seen, candidate, topk, bias):
    biased = np.where(candidate, scores + bias * ~seen, -np.inf)
    right = (np.argsort(-biased, axis=1)[:, :topk] == labels[:, None]).any(axis=1)
    return right[seen[labels]].mean(), right[~seen[labels]].mean()


@pytest.mark.parametrize("topk", [1, 2, 3])
@pytest.mark.parametrize("seed", range(6))
def test_the_exact_curve_is_what_trying_every_bias_gives(seed, topk):
    scores, labels, seen, _ = case = random_case(seed)
    true = scores[np.arange(40), labels, None].astype(float)
    turns = np.unique(np.where(seen[labels, None], true - scores, scores - true))
    biases = [-99, *(turns[1:] + turns[:-1]) / 2, 99]
    s, u = np.array([accuracies(*case, topk, np.float64(bias)) for bias in biases]).T
    metrics = evaluate(*case, topk=topk)
    assert metrics.auc_exact == pytest.approx(np.trapezoid(s, u))
    assert metrics.hm_exact == pytest.approx(np.max(2 * s * u / np.maximum(s + u, 1e-9)))
    assert (metrics.hm_seen, metrics.hm_unseen) == accuracies(*case, topk, metrics.bias)
    assert metrics.hm_at(metrics.bias) == metrics.hm <= metrics.hm_exact + 1e-12


def test_tensors_lists_and_blocks_give_the_same_metrics():
    scores, *rest = case = random_case(0)
    assert evaluate(*map(torch.tensor, case)) == evaluate(*case)
    assert evaluate(*(array.tolist() for array in case)) == evaluate(*case)
    tally = MetricsAccumulator(*rest)
    for block in torch.tensor(scores).split(7):
        tally.add(block)
    assert tally.metrics() == evaluate(*case)


def test_a_constant_model_gains_nothing_from_ties():
    metrics = evaluate(np.zeros((8, 8)), np.arange(8), np.arange(8) < 4)
    assert metrics.best_seen == metrics.best_unseen == 0.25
    assert metrics.hm == metrics.hm_exact == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"scores": np.full((2, 3), np.nan)}, "NaN"),
        ({"labels": [0]}, "one label for each"),
        ({"labels": [0, 3]}, "from 0 to 2"),
        ({"labels": [0, 1]}, "both seen and unseen"),
        ({"seen": [0, 1, 2]}, "not a mask"),
        ({"candidate": [True, True, False]}, "not a candidate"),
        ({"topk": 0}, "1 or more"),
    ],
)
def test_bad_arguments_name_their_cause(change, cause):
    good = {"scores": np.eye(3)[:2], "labels": [0, 2], "seen": [True, True, False]}
    with pytest.raises(InputError, match=cause):
        evaluate(**good | change)
