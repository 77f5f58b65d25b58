import math

import pytest

from protoprop.settings import BUILTIN_ROOT, Settings
from protoprop.support.errors import InputError
from search.space import Space, load_space

HEAD = 'data: {root: "builtin:shapes", split: 4:6}\n'
CLEAN = f"""{HEAD}name: größe
parameters:
  lr: {{min: 5e-5, max: 1e-3, distribution: log_uniform_values}}
  graph_hidden_dim: {{values: [256, 512], when: {{graph_layers: [2, 3]}}}}
  graph_layers:
    values: [1, 2, 3]
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, *overrides, **options):
        data = content if isinstance(content, bytes) else content.encode()
        (tmp_path / "mine.yaml").write_bytes(data)
        return load_space("mine.yaml", overrides, **options)

    return read


@pytest.mark.parametrize("directive", ["", "%YAML 1.1\n---\n"])
def test_exponents_are_numbers_and_ratios_are_splits(load, directive):
    space = load(directive + CLEAN)
    assert (space.data.split, space.parameters["lr"].range.low) == ("4:6", 5e-5)
    space = load(CLEAN, "lr=5e-5", "data.split=2:8", "epochs=[1, 2]", "method=bayes")
    assert (space.data.split, space.default_params()["lr"], space.sampler) == ("2:8", 5e-5, "tpe")
    assert space.parameters["epochs"].values == (1, 2)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("  ", "\u00a0\u00a0"),
        CLEAN.replace("graph_layers:\n", "graph_layers:\n    <<: {values: [9]}\n"),
    ],
    ids=["bom", "utf-16", "crlf", "blank lines", "no-break spaces", "merge"],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(load, saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize(
    ("text", "line", "remedy"),
    [
        ("run_capp: 3", 2, "Did you mean 'run_cap'?"),
        ("seed: 1\nseed: 2", 3, "duplicate key 'seed', first at mine.yaml:2"),
        ("run_cap: many", 2, "run_cap cannot be 'many'. It must be a valid integer"),
        ("resources:\n  concurrency: 0", 3, "or equal to 1 or 'auto'"),
        ("finalists:\n  seed: 3", 3, "Did you mean 'seeds'?"),
        ("metric:\n  name: test_hm", 3, "by test data, and spoil the test. Use val_hm"),
        ("metric: {goal: minimize}", 2, "It must be 'maximize'"),
        ("name: “mine”", 2, "curly quotes"),
        ("parameters:\n\tlr: {value: 1}", 3, "Use spaces, not tabs"),
        ("parameters:\n  lamda_hsic: {value: 1}", 3, "Did you mean 'lambda_hsic'?"),
        ("parameters:\n  lr: 0.1", 3, "Write {value: 0.1}"),
        ("parameters:\n  lr: {min: 1, max: 0.1}", 3, "Swap them"),
        ("parameters:\n  lr: {value: 0,001}", 3, "unknown key '001'"),
        ("parameters:\n  lr: {value: .nan}", 3, "Give a number"),
        ("parameters:\n  lr: {min: 0, max: 1, distribution: log_uniform_values}", 3, "above 0"),
        ("parameters:\n  lr: {min: 0.1, max: 1, distribution: log_uniform}", 3, "exponents"),
        ("parameters:\n  lr: {min: 0.1, max: 1, prior: 2}", 3, "outside 0.1 to 1.0. Move it"),
        ("parameters:\n  scales: {values: [1, 2], prior: 3}", 3, "outside [1, 2]"),
        ("parameters:\n  scales: {values: [1, 1]}", 3, "lists 1 twice"),
        ("parameters:\n  scales: {value: 1.5}", 3, "Give a whole number"),
        ("parameters:\n  world: {values: [open, closed]}", 3, "cannot be searched"),
        ("parameters:\n  lr: {value: 1, when: {scales: [2]}}", 3, "not listed"),
        ("parameters:\n  scales: {values: [1, 2], when: {scales: [2]}}", 3, "circle"),
        ("parameters:\n  model: {values: [protoprop, cge]}", 2, "Set word_vectors"),
        ("method: grid\nparameters:\n  lr: {min: 0.1, max: 1}", 4, "List its values or add q"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_remedy(load, text, line, remedy):
    with pytest.raises(InputError) as caught:
        load(HEAD + text)
    assert str(caught.value).startswith(f"mine.yaml:{line}: ")
    assert remedy in str(caught.value)


@pytest.mark.parametrize("flag", ["epochs=0", "data.imag_size=9", "lr.prior=7", "seed", "seed=[1"])
def test_a_mistake_in_a_flag_names_the_flag(load, flag):
    with pytest.raises(InputError) as caught:
        load(CLEAN, flag)
    assert str(caught.value).startswith(f"--set {flag}: ")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: " + "[" * 5000 + "]" * 5000, "nested more than"),
        ("a: &a [*a]", "nested more than"),
        (
            "a0: &a0 [1]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)),
            "aliases",
        ),
        ("#" * 300_000, "mine.yaml"),
        ("a: !!python/object/apply:os.getcwd []\n" + HEAD, "unknown key 'a'"),
        ("", "not a YAML mapping"),
    ],
    ids=["deep", "circular", "aliases", "large", "code", "empty"],
)
def test_unreasonable_files_are_refused(load, text, cause):
    with pytest.raises(InputError, match=cause):
        load(text)


def test_the_demo_runs_only_when_neither_data_nor_a_cluster_is_there(load, tmp_path):
    text = "data: {root: data/ao_clevr}\nrun_cap: 9\n"
    text += "demo: {run_cap: 2, parameters: {epochs: {value: 1}}}"
    demo = load(text, "epochs=3")
    assert (demo.name, demo.data.root, demo.run_cap) == ("mine-demo", BUILTIN_ROOT, 2)
    assert demo.default_params() == {"epochs": 3}
    for overrides, options in (
        ([], {"on_cluster": True}),
        ([], {"data": "real"}),
        (["data.root=real"], {}),
    ):
        with pytest.raises(InputError, match=r"there is no data at .*--data PATH"):
            load(text, *overrides, **options)
    with pytest.raises(InputError, match=r"there is no data at .*ao_clever"):
        load(text.replace("ao_clevr", "ao_clever"))
    (tmp_path / "data" / "ao_clevr").mkdir(parents=True)
    assert (load(text).name, load(text).run_cap) == ("mine", 9)


def test_an_inactive_parameter_is_left_out(load):
    space = load(CLEAN)
    assert space.default_params() == {"lr": 5e-4, "graph_layers": 2, "graph_hidden_dim": 512}
    assert "graph_hidden_dim" not in space.complete({"graph_layers": 1, "graph_hidden_dim": 256})


@pytest.mark.parametrize(
    "override",
    [
        "batch_size={min: 16, max: 100, q: 8}",
        "batch_size={min: 16, max: 100, distribution: log_uniform_values}",
        "epochs={min: 1, max: 9, distribution: int_uniform}",
        "warmup={min: 0.2, max: 0.9, distribution: q_uniform, q: 0.25}",
        "backbone_lr=[null, 1e-5]",
    ],
)
def test_a_space_survives_the_journals_round_trip(load, override):
    space = load(CLEAN, override)
    assert Space.model_validate(space.to_dict()) == space
    assert all(parameter.allows(parameter.prior) for parameter in space.searched)


@pytest.mark.parametrize(
    ("name", "rates", "lr", "batch"),
    [
        ("aoclevr", (5e-5, 1e-4, 5e-4, 1e-3), 5e-4, 256),
        ("utzappos", (5e-5, 5e-4, 5e-3), 5e-5, 128),
        ("cgqa", (5e-5, 5e-4, 5e-3), 5e-5, 128),
    ],
)
def test_shipped_spaces_hold_the_appendixs_ranges_and_choices(name, rates, lr, batch):
    space = load_space(name, data=BUILTIN_ROOT)
    costs = (0, 0.005, 0.01, 0.05, 0.1)
    assert {p.name: (p.values, p.prior) for p in space.searched} == {
        "lr": (rates, lr),
        "weight_decay": ((0, 5e-5, 5e-4), 5e-5),
        "prototype_dim": ((256, 300, 512), 256),
        "backbone_dim": ((256, 300, 512), 512),
        "graph_layers": ((1, 2, 3), 2),
        "graph_hidden_dim": ((256, 512, 1024, 2048, 4096), 512),
        "lambda_hsic": ((0, 1, 5, 10, 25, 50), 10),
        "lambda_clst": (costs, 0.01),
        "lambda_sep": (costs, 0.01),
    }
    assert Settings.from_dict(space.default_params()).batch_size == batch
    assert math.prod(len(p.values) for p in space.searched) == 60_750 * len(rates)


def test_method_is_another_name_for_sampler(load):
    assert load(f"{CLEAN}\nmethod: tpe").sampler == load(f"{CLEAN}\nsampler: tpe").sampler == "tpe"
    assert load(f"{CLEAN}\nsampler: tpe", "method=random").sampler == "random"
    assert load(f"{CLEAN}\nmethod: tpe", "sampler=random").sampler == "random"
    with pytest.raises(InputError, match="another name for sampler"):
        load(f"{CLEAN}\nmethod: tpe\nsampler: tpe")
