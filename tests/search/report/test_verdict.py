import pytest

from search.state.significance import t_test


@pytest.mark.parametrize(("ours", "theirs"), [([0.9], [0.1, 0.2]), ([0.9, 0.9], [0.1, 0.1])])
def test_there_is_no_verdict_without_a_spread_over_seeds(ours, theirs):
    verdict = t_test(ours, theirs)
    assert verdict.exceeds_noise is None
    assert "luck cannot be ruled out" in verdict.sentence()


def test_a_winner_that_loses_is_said_to_lose():
    verdict = t_test([0.50, 0.51, 0.52], [0.80, 0.81, 0.82])
    assert verdict.sentence().startswith("That exceeds the noise between seeds (95% interval -32.3")
