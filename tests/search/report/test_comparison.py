"""Comparisons of made-up searches. No model is trained."""

import json
import random
import statistics
from dataclasses import replace
from functools import partial

import pytest
from scipy import stats

import search
from protoprop.support.errors import InputError
from search.cli import main
from search.report.comparison.differences import clear_leader, difference, differences
from search.report.comparison.entries import Comparison, ComparisonEntry, EntryScores
from search.report.comparison.notices import notices
from search.state.records import Run
from tests.search.report import runs


def made(folder, model, scores, split="4:6", fingerprint="f00dfeed", trials=1, **record):
    """A search whose priors score `scores` on fresh seeds."""
    parameters = {"epochs": {"value": 1}, "model": {"value": model}}
    space = runs.make_space(parameters=parameters, data={"root": "/data", "split": split})
    params = space.default_params()
    searched = [runs.trained(0, params, [0.9])]
    searched += [runs.trained(n, params, [0.1], "diverged") for n in range(1, trials)]
    seeds = [
        runs.trained(trials + n, params, [score], seed=n + 1, source=0)
        for n, score in enumerate(scores)
    ]
    return runs.store(folder, searched + seeds, space, fingerprint=fingerprint, **record)


def entry(model, scores, **terms):
    seeds = {n: {"hm": hm} for n, hm in enumerate(scores)}
    return ComparisonEntry(
        model, None, val=EntryScores({"hm": statistics.fmean(scores)}, seeds, **terms)
    )


def test_the_table_has_every_format_and_bolds_only_a_clear_leader(tmp_path):
    ours = made(tmp_path / "a", "protoprop", [0.60, 0.62, 0.64])
    theirs = runs.add_test(made(tmp_path / "b", "independent", [0.40, 0.43, 0.44], trials=5))
    result = search.compare([ours.folder, theirs.folder], out=tmp_path / "out")
    first, second = json.loads((result.folder / "comparison.json").read_text())["rows"]
    assert (first["model"], first["run"], first["test"]) == ("protoprop", str(ours.folder), None)
    assert second["test"]["hm"] == pytest.approx(statistics.mean([0.38, 0.41, 0.42]))
    assert list(result.table["cost_spent"]) == pytest.approx([4, 8], rel=0.05)

    def text(suffix):
        return (result.folder / f"comparison{suffix}").read_text(encoding="utf-8")

    assert "Test" not in text(".md") and "| **62.0 ± 1.2** | 3 |" in text(".md")
    assert text(".md").count("**") == 2 * text(".tex").count(r"\textbf") == 8
    assert "62.0 ± 1.2" in text(".csv") and "*" not in text(".csv")
    assert "<strong>62.0 ± 1.2</strong>" in text(".html")
    assert "The costs are unequal" in text(".html")
    assert "independent" in text("-scores.svg")
    assert (result.folder / "comparison-differences.pdf").read_bytes().startswith(b"%PDF")
    assert not search.open_run(ours.folder).read().tests


def test_tested_runs_over_splits_are_paired_by_seed_and_by_split(tmp_path):
    folders = [
        runs.add_test(made(tmp_path / f"{split[0]}{model}", model, scores, split, split)).folder
        for split, level in (("2:8", 0.8), ("4:6", 0.5))
        for model, scores in (("protoprop", [level, 0.7]), ("independent", [0.6, 0.65]))
    ]
    result = search.compare(folders, out=tmp_path / "out", against="independent")
    gaps = {d["split"]: d for d in result.summary["differences"] if d["metric"] == "hm"}
    assert (result.summary["scores"], result.summary["comparisons"]) == ("test", 3)
    expected = {"2:8": -0.125, "4:6": 0.025, "all": -0.05}
    assert {split: gap["difference"] for split, gap in gaps.items()} == pytest.approx(expected)
    assert "**" not in (result.folder / "comparison.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("split", ["4:6", "2:8"])
def test_runs_on_different_data_are_refused(tmp_path, split):
    one = made(tmp_path / "a", "protoprop", [0.5])
    other = made(tmp_path / "b", "independent", [0.5], split, "0ther")
    with pytest.raises(InputError, match=r"(?s)different data.*f00dfeed.*0ther"):
        search.compare([one.folder, other.folder], out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_run_with_no_result_keeps_its_row_and_its_name_stays_text(tmp_path):
    good, bad = runs.searched(tmp_path / "$x_{$ <b>", 3), runs.failed(tmp_path / "bad")
    with pytest.warns(match="bad has no final result: RuntimeError: CUDA"):
        result = search.compare([good.folder, bad.folder], out=tmp_path / "out")
    assert [(row["model"], bool(row["val"])) for row in result.summary["rows"]] == [
        ("$x_{$ <b>", True),
        ("bad", False),
    ]
    assert "<b>" not in result.page.read_text(encoding="utf-8")


def test_a_warning_about_the_data_is_given_once_with_the_result(tmp_path, capsys):
    folders = [tmp_path / "a", tmp_path / "b"]
    for folder in folders:
        made(folder, "protoprop", [0.5], data_warnings=("Never trained: purple.",))
    with pytest.raises(SystemExit, match="0"):
        main(["compare", *map(str, folders), "--out", str(tmp_path)])
    stored = [(tmp_path / f"comparison.{end}").read_text("utf-8") for end in ("json", "html")]
    for text in capsys.readouterr().out, *stored:
        assert text.count("Never trained: purple.") == 1


def test_an_interval_widens_with_the_number_of_comparisons():
    ours, theirs = {1: 0.5, 2: 0.7, 3: 0.9}, {3: 0.6, 2: 0.5, 1: 0.4}
    # Differences 0.1, 0.2, 0.3. Student's t on 2 degrees is 4.303 at 95%, and 9.925 at 99%.
    for family, t in ((1, 4.303), (5, 9.925)):
        gap = difference(ours, theirs, family)
        assert gap.paired and gap.high == pytest.approx(0.2 + t * 0.1 / 3**0.5, abs=1e-4)
    assert not difference(ours, {4: 0.1, 5: 0.2}, 1).paired
    assert difference(ours, theirs, 1000).high == 1
    assert difference({1: 0.9}, {1: 0.1}, 1).p_value is None


@pytest.mark.parametrize("paired", [True, False])
def test_a_difference_is_scipys_t_test(paired):
    rng = random.Random(0)
    for size in 2, 3, 5, 9:
        ours = {n: rng.gauss(0.5, 0.002) for n in range(size)}
        theirs = {n: rng.gauss(0.5, 0.004) for n in range(size + (not paired))}
        test = stats.ttest_rel if paired else partial(stats.ttest_ind, equal_var=False)
        expected, gap = (
            test(list(ours.values()), list(theirs.values())),
            difference(ours, theirs, 1),
        )
        assert gap.p_value == pytest.approx(expected.pvalue)
        assert gap.exceeds_noise == (expected.pvalue < 0.05)
        assert (gap.low, gap.high) == pytest.approx(expected.confidence_interval())


@pytest.mark.parametrize("other", [{"protocol": ("open", 1)}, {"images": "others"}])
def test_scores_by_another_protocol_or_of_other_images_name_no_leader(other):
    terms = {"protocol": ("closed", 1), "images": "these"}

    def compared(theirs):
        entries = entry("a", [0.8, 0.81, 0.83], **terms), entry("b", [0.4, 0.42, 0.41], **theirs)
        return Comparison(entries, "a")

    assert clear_leader(compared(terms), None, "hm") == "a"
    unlike = compared(terms | other)
    assert not clear_leader(unlike, None, "hm") and not differences(unlike, "hm")
    assert any("No leader is named" in notice.title for notice in notices(unlike))


def test_splits_that_are_the_same_data_count_once_over_all_splits(tmp_path):
    def on(split, fingerprint, gain):
        run = Run(tmp_path, "id", runs.make_space(), "Shoes", fingerprint)
        both = entry("a", [0.5 + gain]), entry("b", [0.5])
        return [replace(each, split=split, run=run) for each in both]

    entries = [*on("1:9", "same", 0.3), *on("2:8", "same", 0.3), *on("4:6", "other", 0.1)]
    assert differences(Comparison(entries, "a"), "hm")["b", "all"].difference == pytest.approx(0.2)


def test_equal_models_are_seldom_bold():
    rng = random.Random(0)

    def leader():
        entries = [entry(m, [rng.gauss(0.5, 0.02) for _ in range(3)]) for m in "abc"]
        return clear_leader(Comparison(entries, "a"), None, "hm")

    assert sum(leader() is not None for _ in range(300)) <= 0.05 * 300
