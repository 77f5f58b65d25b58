"""Sweep files as people write them for Weights & Biases, absurd values, and a fuzz."""

import random
import re

import pytest

from protoprop.settings import BUILTIN_ROOT
from protoprop.support.errors import InputError
from search.space import Space, load_space
from search.strategy.asha import plan_rungs

SWEEP = """\
program: train.py
entity: lab
method: bayes
metric: {name: val/hm, goal: maximize, target: 0.9}
early_terminate: {type: hyperband, max_iter: 27, s: 2, strict: true}
parameters:
  learning-rate: {distribution: log_uniform, min: -9.21, max: -4.605}
  trainer.max_epochs: {min: 10, max: 30}
  batch_size: {distribution: q_uniform, min: 10, max: 64, q: 8}
  optimizer: {values: [Adam, AdamW], probabilities: [0.2, 0.8]}
  graph:
    parameters:
      graph_layers: {distribution: categorical, values: [1, 2]}
command: ["${env}", python, "${program}", "${args}"]
"""
OURS = """\
method: tpe
early_terminate: {type: asha, min_epochs: 3.0, eta: 3}
parameters:
  lr: {distribution: log_uniform_values, min: 1e-4, max: 1e-2}
  epochs: {min: 10, max: 30}
  batch_size: {min: 10, max: 64, q: 8}
  optimizer: {values: [adam, adamw]}
  graph_layers: {values: [1, 2]}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, *overrides, data=BUILTIN_ROOT):
        (tmp_path / "sweep.yaml").write_text(text)
        read.notes = []
        return load_space("sweep.yaml", overrides, data=data, notify=read.notes.append)

    return read


def test_a_sweep_file_is_translated_with_a_note_on_each_change(load):
    space, notes = load(SWEEP), load.notes
    assert space == load(OURS)
    for line, words in [
        (1, "only W&B needs it: program, command, entity"),
        (4, "metric.target is ignored"),
        (5, "asha with eta 3 and min_epochs 3"),
        (7, "learning-rate is read as lr"),
        (7, "0.0001 to 0.01"),
        (8, "W&B takes whole numbers"),
        (10, "equally likely"),
        (13, "graph.graph_layers is read as graph_layers"),
    ]:
        assert any(f"sweep.yaml:{line}: " in note and words in note for note in notes), words
    assert load(SWEEP, "lr=0.5").default_params()["lr"] == 0.5


def test_a_step_that_wandb_counts_otherwise_is_warned_of_and_kept(load):
    assert load(OURS).parameters["batch_size"].allows(18)
    (note,) = load.notes
    assert "takes 10, 18" in note and "multiples of 8" in note
    load("parameters: {warmup: {min: 0.3, max: 0.9, q: 0.1}, epochs: {min: 1, max: 3}}")
    assert load.notes == []


def test_a_grid_is_searched_whole_unless_it_is_given_a_limit(load):
    grid = (
        "method: grid\nparameters: {batch_size: {min: 2, max: 11}, lr: {values: [0.1, 0.2, 0.3]}, "
    )
    grid += "warmup: {min: 0.1, max: 0.7, q: 0.2}, epochs: {value: 8}}"
    assert (load(grid).run_cap, load(grid, "run_cap=5").run_cap) == (10 * 3 * 4, 5)
    with pytest.raises(InputError, match=r"sweep\.yaml:1: this grid has more than 1,000,000"):
        load(grid, "epochs={min: 1, max: 9000, q: 1}")


@pytest.mark.parametrize(
    ("name", "entry", "ends"),
    [
        ("lr", "log_uniform, min: -9.21, max: -4.605", (1e-4, 1e-2)),
        ("lr", "log_uniform, min: -7, max: 0", (9.119e-4, 1)),
        ("lr", "inv_log_uniform, min: 4.605, max: 9.21", (1e-4, 1e-2)),
        ("batch_size", "q_log_uniform, min: 3.466, max: 5.545, q: 8", (32, 256)),
    ],
)
def test_exponents_are_read_in_a_file_with_no_other_sign_of_wandb(load, name, entry, ends):
    span = load(f"parameters: {{{name}: {{distribution: {entry}}}}}").parameters[name].range
    assert span.log and (span.low, span.high) == ends


@pytest.mark.parametrize(
    ("head", "ends"),
    [("", "1, max: 10"), ("program: a.py", "0.001, max: 10"), ("program: a.py", "0.2, max: 0.9")],
)
def test_values_in_the_place_of_exponents_are_refused(load, head, ends):
    with pytest.raises(InputError, match="Use log_uniform_values"):
        load(f"{head}\nparameters: {{lambda_hsic: {{distribution: log_uniform, min: {ends}}}}}")


def test_all_that_has_no_equivalent_is_named_at_once_and_nothing_else(load):
    text = """\
program: train.py
name: "lr/bs"
metric:
  name: val_loss
  goal: minimize
parameters:
  model: {values: [resnet, vit]}
  model.dropout: {values: [0.1, 0.5]}
  optimizer: {values: [adam, sgd]}
  weight_decay: {value: 0.1, when: {optimizer: [adam]}}
  lr: {distribution: log_uniform, min: 0.0001, max: 0.1}
  warmup: {distribution: normal, mu: 0.1, sigma: 0.01}
  crop: {value: pad}
run_capp: 3
"""
    with pytest.raises(InputError) as caught:
        load(text, data=None)
    *lines, last = str(caught.value).splitlines()
    assert [int(line.split(":")[1]) for line in lines] == [2, 4, 5, 7, 8, 9, 11, 12, 13, 14]
    assert "data.crop" in lines[-2] and "no data is named" in last


def listing(name, count):
    return f"{name}: {{values: {[f'a/{number}' for number in range(count)]}}}"


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("parameters: {prototype_dim: {value: 1e9}}", "32768 or less"),
        ("parameters: {graph_hidden_dim: {min: 1, max: 1e9}}", "32768 or less"),
        ("parameters: {epochs: {value: 1e9}}", "100000 or less"),
        ("parameters: {eval_every: {value: 1e-9}}", "1,000,000 times at most"),
        ("parameters: {eval_every: {values: [1, 1e-9], prior: 1}}", "1,000,000 times at most"),
        ("parameters: {eval_every: {min: 1e-9, max: 1}}", "1,000,000 times at most"),
        ("parameters: {lr: {min: 0.1, max: 1, q: 1e-320}}", "1e-12 or more"),
        ("parameters: {lr: {min: 1, max: 1e300, q: 1e-10}}", "or more"),
        (f"parameters: {{lr: {{value: {'9' * 400}}}}}", "40 digits"),
        (f"parameters: {{{listing('backbone', 50)}, {listing('weights', 50)}}}", "2,000 comb"),
        ('parameters: {lr: "\\ud800"}', "not a character of text"),
        ("run_cap: 1000000000", "equal to 1000000"),
        ("run_cap: 1e9", "a valid integer"),
        ("budget: 1e9", "100,000 trainings"),
        ("early_terminate: {eta: 1.0000001}", "equal to 1.01"),
        ("early_terminate: {min_epochs: 1e-320}", "equal to 0.0001"),
        ("finalists: {top: 1000000000}", "equal to 1000"),
        ("finalists: {seeds: 1000000000}", "equal to 1000"),
        ("seed: !!bool x", "'x' is no !!bool"),
        (f"a: &a {'x' * 20_000}\nname: [{'*a,' * 60}]", "1,000,000 characters"),
    ],
    ids=lambda text: text[:50],
)
def test_an_absurd_value_is_refused_with_its_limit(load, text, limit):
    with pytest.raises(InputError, match=limit):
        load(text)


JUNK = [
    *("", "null", "true", "0", "-1", "1e9", "1000000000", "1e-320", "1e308", "1.0000001", ".nan"),
    *(".inf", "[]", "{}", "[[1]]", "[{}]", "{a: 1}", "{value: {}}", "{values: [[]]}", "!!int ''"),
    *("!!float x", "!!set {a}", "*none", "&a [*a]", '"\\0"', '"\\ud800"', "~nobody/x", "x" * 300),
    *("2001-13-45", "0x_", "auto", "hyperband", "log_uniform", "model", "parameters", "when", "<<"),
]
FULL = """\
name: mine
data: {root: "builtin:shapes", split: 4:6, columns: {image: file}}
run_cap: 9
budget: 20
finalists: {top: 2, seeds: 3}
resources: {gpus_per_trial: 0.5}
checkpoints: {storage: store}
demo: {run_cap: 2, parameters: {epochs: {value: 1}}}
models: {independent: {run_cap: 3}}
early_terminate: {type: asha, min_epochs: 1, eta: 2}
parameters:
  model: {value: protoprop}
  epochs: {min: 2, max: 8, q: 2, prior: 4}
  graph_layers: {values: [1, 2]}
  graph_hidden_dim: {values: [8, 16], when: {graph_layers: [2]}}
"""


def fuzz(load, seeds):
    """How many of the files that these seeds spoil are accepted."""
    accepted = 0
    for rng in map(random.Random, seeds):
        text = rng.choice([FULL, SWEEP + 'data: {root: "builtin:shapes"}'])
        for _ in range(rng.choice([1, 1, 2])):
            pattern = rng.choice([r"[\w.-]+", r"(?<=: )[\w.\"-][^,}\n]*", r"\{[^{}]*\}", "."])
            start, end = rng.choice(list(re.finditer(pattern, text))).span()
            text = text[:start] + rng.choice(JUNK) + text[end:]
        try:
            space = load(text, data=None)
        except InputError:
            continue
        assert Space.model_validate(space.to_dict()) == space, text
        assert len(plan_rungs(space, 1000)) < 3000, text
        accepted += 1
    return accepted


def test_a_spoilt_file_gives_a_space_or_an_input_error(load):
    assert 5 < fuzz(load, range(150)) < 100
