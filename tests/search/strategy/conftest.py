import pytest

from search.space import load_space
from search.state.records import Run
from tests.search.commands import SPACE

BUDGETED = "\n".join(
    line for line in SPACE.splitlines() if not line.startswith(("run_cap", "finalists"))
)


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "space.yaml").write_text(BUDGETED)

    def make(name, budget, *overrides):
        space = load_space(tmp_path / "space.yaml", overrides, budget=budget)
        return Run(tmp_path / name, name, space, "made up", "fingerprint", (1.0, 2.0, 4.0))

    return make
