import random

from search.space import Space
from search.strategy.asha import plan_rungs


def make_space(parameters=None, **stopping):
    return Space(name="test", data={}, early_terminate=stopping, parameters=parameters or {})


def test_given_rungs_grow_by_eta_and_stay_clear_of_the_end():
    assert plan_rungs(make_space(min_epochs=0.125), 80_000) == (0.125, 0.375, 1.125, 3.375)
    assert plan_rungs(make_space({"epochs": {"value": 0.9}}, min_epochs=0.1), 9) == (0.1, 0.3)
    assert plan_rungs(make_space(min_epochs=5), 80_000) == ()
    assert plan_rungs(make_space(type="none"), 80_000) == ()


def test_rungs_follow_the_longest_training_of_the_space():
    for epochs in ({"values": [10, 2], "prior": 2}, {"min": 1, "max": 10}):
        assert plan_rungs(make_space({"epochs": epochs}, min_epochs=1), 500) == (1, 3)


def test_automatic_rungs_are_geometric_from_a_fiftieth_but_wait_for_twenty_steps():
    space = make_space({"epochs": {"value": 50}, "batch_size": {"values": [8, 32]}})
    assert plan_rungs(space, 100_000) == (1, 3, 7, 19)
    assert plan_rungs(space, 64) == (10,)


def test_automatic_rungs_are_always_usable():
    rng = random.Random(0)
    for _ in range(200):
        epochs, eta = round(10 ** rng.uniform(-1, 2.5), 2), rng.choice([1.5, 2, 3, 4, 10])
        space = make_space({"epochs": {"value": epochs}}, eta=eta)
        rungs = plan_rungs(space, int(10 ** rng.uniform(0, 6)))
        assert list(rungs) == sorted(set(rungs))
        assert all(0 < rung < epochs for rung in rungs)
