"""The report of a search that has a budget."""

from search.state.journal import read_run
from search.state.records import Decision, Role
from tests.search.report import runs
from tests.search.report.test_page import PRIORS, table, text_of

OTHER = PRIORS | {"lr": 1e-3}


def budgeted(folder, trials, budget=20, decided=None):
    runs.store(folder, trials, runs.make_space(budget=budget))
    run = read_run(folder)
    run.decision = decided and Decision(run.terms, *decided)
    return run


def test_a_search_under_way_shows_its_paused_trials_and_what_is_left(tmp_path):
    trials = [runs.trained(0, PRIORS, [0.5] * 9), runs.trained(1, OTHER, [0.6] * 3, "paused")]
    text = text_of(budgeted(tmp_path, trials))
    assert "1 complete, 1 paused" in text and "Trial 1 leads" in text
    assert "1.3 of 20 trainings spent, 18.7 left" in text
    assert "15 min of 6h spent on 1.3 trainings" in text_of(budgeted(tmp_path / "h", trials, "6h"))


def test_the_race_is_shown_apart_from_the_seeds_that_measure_its_winner(tmp_path):
    def seed(number, source, seed, score, role=Role.SELECTION):
        curve = [score - 0.1] * 8 + [score]
        return runs.trained(number, OTHER, curve, seed=seed, source=source, role=role)

    trials = [runs.trained(n, OTHER, [score] * 9) for n, score in enumerate((0.5, 0.9, 0.8))]
    trials += [seed(3, 1, 1, 0.5), seed(4, 2, 1, 0.8), seed(5, 2, 2, 0.6, Role.EVALUATION)]
    run = budgeted(tmp_path, [*trials, seed(6, 2, 3, 0.7, Role.EVALUATION)], decided=(2, 2, 0))
    text = text_of(run)
    assert "Trial 2 has validation HM 65.0" in text and "95% interval" in text
    assert "still improving at its last epoch" in text
    assert [list(row.values()) for row in table(run, "finalists")] == [
        ["2", "80.0", "80.0", "wins"],
        ["1", "90.0", "70.0", "loses"],
    ]
    assert list(table(run, "seeds")[0].values()) == ["Winner (trial 2)", "70.0, 60.0", "65.0 ± 5.0"]
