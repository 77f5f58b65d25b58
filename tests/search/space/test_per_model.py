import pytest

from protoprop.support.errors import InputError
from search.space import load_space
from search.space.grid import count_configurations

COMPARED = ["protoprop", "independent", "le_plus", "attop", "tmn", "symnet", "causal", "compcos"]
SPACE = """\
data: {root: "builtin:shapes"}
parameters:
  lr: {values: [0.1, 0.2]}
  epochs: {value: 3}
models:
  protoprop: {parameters: {lambda_hsic: {values: [0, 10]}}}
  independent:
    run_cap: 7
    parameters: {lr: {value: 0.3}}
  plain: {parameters: {model: {value: protoprop}, lambda_hsic: {value: 0}}}
  cge:
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "s.yaml").write_text(SPACE)
    return tmp_path / "s.yaml"


def test_a_model_gets_its_own_section_and_no_other(file):
    assert [p.name for p in load_space(file).searched] == ["lr", "lambda_hsic"]
    space = load_space(file, ["model=independent"])
    assert (space.run_cap, space.default_params()) == (
        7,
        {"lr": 0.3, "epochs": 3, "model": "independent"},
    )


def test_flags_go_over_a_section(file):
    assert load_space(file, ["model=independent", "lr=0.5"]).default_params()["lr"] == 0.5


def test_a_variant_has_a_name_of_its_own(file):
    priors = load_space(file, ["model=plain"]).default_params()
    assert (priors["model"], priors["lambda_hsic"]) == ("protoprop", 0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  cge:", "  cgee:", r"s.yaml:11: there is no model 'cgee'. Did you mean 'cge'"),
        ("  cge:", "  cge: 3", r"s.yaml:11: cge needs a mapping"),
        ("lambda_hsic: {values", "lamda_hsic: {values", r"s.yaml:6: unknown parameter"),
        ("epochs: {value: 3}", "model: {values: [protoprop, independent]}", "one model a search"),
    ],
)
def test_mistakes_are_named_with_their_line(file, old, new, message):
    file.write_text(SPACE.replace(old, new))
    with pytest.raises(InputError, match=message):
        load_space(file)


@pytest.mark.parametrize("model", COMPARED)
def test_the_shipped_comparison_searches_only_what_each_model_reads(model):
    space = load_space("utzappos-compare", [f"model={model}"], data="builtin:shapes")
    assert space.searched
    assert not space.ignored


def test_ranges_that_the_model_does_not_read_leave_one_configuration():
    space = load_space("custom-language", ["model=zero_shot"], data="builtin:shapes")
    assert count_configurations(space, 10) == 1
