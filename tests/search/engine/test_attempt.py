"""A process that trains one trial after another must not keep the earlier ones."""

from tests.search.commands import finish

COUNTING_TRAINERS = """
import gc, sys
from protoprop.training.loop import Trainer
from search.cli import main

gc.disable()
try:
    main(sys.argv[1:])
finally:
    print("Trainers left:", sum(type(each) is Trainer for each in gc.get_objects()))
"""


def test_a_trainer_is_freed_with_no_help_from_the_garbage_collector(workspace):
    arguments = "search", "--space", "space.yaml", "--trials", "3"
    output = finish(workspace.start(*arguments, entry=("-c", COUNTING_TRAINERS)))

    assert len(workspace.read().trials) == 3
    assert "Trainers left: 0" in output
