"""Made-up searches, stored through the real journal. No model is trained."""

import base64
import io
import math
import random
import statistics
from collections import Counter
from contextlib import closing
from dataclasses import asdict

from PIL import Image

from search.space import Space
from search.state.evidence import (
    FILE,
    Evidence,
    Example,
    LabelErrors,
    PairCount,
    PatchPoint,
    SeenUnseenCurve,
)
from search.state.journal import Journal, read_run
from search.state.model_sources import made_from
from search.state.ranking import default_configuration, leaderboard, mean_and_error, winner
from search.state.records import Decision, Evaluation, Launch, Role, Run, TestUse, Trial
from search.state.significance import t_test

START = 1_750_000_000.0
PARAMETERS = {
    "epochs": {"value": 9},
    "lr": {"min": 5e-5, "max": 5e-3, "distribution": "log_uniform_values", "prior": 5e-4},
    "lambda_hsic": {"values": [0, 1, 5, 10, 25, 50], "prior": 10},
    "graph_layers": {"values": [1, 2, 3], "prior": 2},
    "graph_hidden_dim": {"values": [256, 512, 1024], "when": {"graph_layers": [2, 3]}},
    "schedule": {"values": ["constant", "cosine"]},
}


def make_space(**changes):
    fields = {"name": "shoes", "data": {"root": "/data/shoes"}, "parameters": PARAMETERS}
    return Space.model_validate(fields | {"validation": {"folds": 0}} | changes)


def decide(run):
    """The best mean on fresh seeds wins, or the leader. Its seeds and the priors' are held out."""
    if not (all(trial.finished for trial in run.trials) and leaderboard(run)):
        return
    if any(trial.role == "evaluation" for trial in run.trials):  # the test has its own decision
        return
    seeds = {}
    for trial in run.trials:
        if trial.source is not None and trial.evaluations:
            seeds.setdefault(trial.source, []).append(trial)
    means = {n: statistics.fmean(t.best("hm").val["hm"] for t in seeds[n]) for n in seeds}
    best = max(means, key=means.get, default=leaderboard(run)[0].number)
    for trial in (*seeds.get(best, ()), *seeds.get(0, ())):
        trial.role = Role.EVALUATION
    run.decision = Decision(run.terms, best, len(seeds.get(best, ())), len(seeds.get(0, ())))


def metrics(hm):
    names = "hm", "hm_exact", "hm_seen", "hm_unseen", "best_seen", "best_unseen"
    return dict.fromkeys(names, hm) | {"auc": hm**2, "auc_exact": hm**2}


def trained(number, params, scores, state="complete", **fields):
    """A trial that validated after each epoch, each of which took ten seconds."""
    evaluations = [
        Evaluation(epoch, metrics(hm), seconds=10, time=START + 100 * number + epoch)
        for epoch, hm in enumerate(scores, start=1)
    ]
    if fields.get("source") is not None:
        fields.setdefault("role", Role.SELECTION)
    return Trial(number, params, state=state, evaluations=evaluations, device="cpu", **fields)


def store(folder, trials, space=None, **fields):
    launch = Launch(
        START, START + 900, "protoprop search --space shoes", {"torch": "2.9"}, "2 CPUs"
    )
    space = space or make_space()
    run = Run(folder, "0a1b2c", space, "Shoes", "f00dfeed", (1, 3), trials=trials)
    decide(run)
    vars(run).update(fields)
    with closing(Journal.create(run)) as journal:
        journal.add_launch(launch)
    return read_run(folder)


def searched(folder, trials, seeds=0, space=None, **fields):
    """Random search with early stopping, then `seeds` fresh seeds for the best two and trial 0."""
    space, rng = space or make_space(), random.Random(0)
    drawn = [space.default_params(), *(draw(space, rng) for _ in range(trials - 1))]
    made = []
    for number, params in enumerate(drawn):
        scores = _curve(params, rng)
        epochs = 9 if number == 0 or scores[2] > 0.5 else 3 if scores[0] > 0.2 else 1
        made.append(
            trained(number, params, scores[:epochs], "pruned" if epochs < 9 else "complete")
        )
    leaders = leaderboard(Run(folder, "", space, "", "", trials=made))[:2]
    for source in sorted({0, *(trial.number for trial in leaders)}):
        for seed in range(1, seeds + 1):
            scores = _curve(drawn[source], rng)
            made.append(trained(len(made), drawn[source], scores, seed=seed, source=source))
    return store(folder, made, space, **fields)


def failed(folder, error="RuntimeError: CUDA out of memory"):
    params = make_space().default_params()
    return store(folder, [trained(n, params, [], "failed", error=error) for n in range(7)])


def add_test(run, attributes=("red", "green", "blue"), objects=("boot", "clog"), images=300):
    """Records a test on which each seed scores 2 points below its validation."""

    def side(contender):
        seeds = [
            {"trial": seed.number, "seed": seed.seed, "test": metrics(hm) | {"hm_at_val_bias": hm}}
            for seed in contender.seeds
            for hm in [seed.best("hm").val["hm"] - 0.02]
        ]
        return {"test": mean_and_error([seed["test"] for seed in seeds]), "seeds": seeds}

    best = winner(run)
    ours, theirs = side(best), side(default_configuration(run))
    verdict = t_test(*([seed["test"]["hm"] for seed in s["seeds"]] for s in (ours, theirs)))
    details = {"metric": "hm", "world": "closed", "topk": 1, "seeds": ours["seeds"]}
    details |= {"baseline": theirs, "verdict": asdict(verdict), "made_from": made_from(run)}
    time = START + 3600 * (len(run.tests) + 1)
    with closing(Journal(run.folder)) as journal:
        journal.add_test(
            TestUse(time, len(run.search_trials), best.trial.number, ours["test"], details)
        )
    (run.folder / FILE).parent.mkdir(exist_ok=True)
    (run.folder / FILE).write_bytes(evidence(time, attributes, objects, images).to_json())
    return read_run(run.folder)


def evidence(time, attributes, objects, images):
    rng, jpeg = random.Random(0), io.BytesIO()
    Image.new("RGB", (16, 16), "tan").save(jpeg, "JPEG")

    def pair():
        return tuple(int(len(names) * rng.random() ** 3) for names in (attributes, objects))

    truths = [pair() for _ in range(images)]
    answers = Counter((truth, truth if rng.random() < 0.7 else pair()) for truth in truths)
    points = [PatchPoint(rng.random(), rng.random(), truth) for truth in truths if max(truth) < 10]
    grid = [[0.0, 1.0], [0.5, 0.2]]
    return Evidence(
        time,
        list(attributes),
        list(objects),
        [SeenUnseenCurve([0.9, 0.8, 0.0], [0.0, 0.8, 0.9])],
        [SeenUnseenCurve([0.9, 0.7, 0.0], [0.0, 0.7, 0.8])],
        [PairCount(truth, given, sum(truth) % 3 > 0, n) for (truth, given), n in answers.items()],
        [
            LabelErrors("size", attributes[0], 100, 40),
            LabelErrors("size", "large", images - 100, 20),
        ],
        points[:500],
        points[:500],
        [Example(base64.b64encode(jpeg.getvalue()).decode(), (0, 0), (1, 1), True, grid, grid)],
    )


def draw(space, rng):
    def value(parameter):
        if span := parameter.range:
            return span.low * (span.high / span.low) ** rng.random()
        return rng.choice(parameter.values)

    return space.complete({parameter.name: value(parameter) for parameter in space.searched})


def _curve(params, rng):
    """The learning rate matters most, and λ_h a little."""
    level = 0.92 - 0.25 * abs(math.log10(params["lr"] / 1.5e-3)) - 0.003 * params["lambda_hsic"]
    return [level * (1 - 0.7**epoch) + rng.gauss(0, 0.015) for epoch in range(1, 10)]
