"""docs/tutorial.md, block by block, as a reader would type it."""

import re
import shlex
import subprocess
import sys

import pytest
from huggingface_hub import try_to_load_from_cache

from tests.search.commands import ROOT

BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.DOTALL)


def test_the_space_shown_is_the_examples():
    assert ("yaml", (ROOT / "examples" / "tutorial.yaml").read_text()) in BLOCKS


@pytest.mark.slow
def test_its_commands_lead_from_photographs_to_the_right_prediction(workspace):
    if not try_to_load_from_cache("microsoft/resnet-18", "model.safetensors"):
        pytest.skip("needs the published ResNet-18: run `make models`")
    (workspace.folder / "examples").symlink_to(ROOT / "examples")
    printed = []
    for language, code in BLOCKS:
        program, *words = shlex.split(code) if language == "sh" else (language, "-c", code)
        if program == "protoprop":
            printed.append(workspace.command(*words))
        elif program == "python":
            place = {"cwd": workspace.folder, "env": workspace.env}
            printed.append(subprocess.check_output([sys.executable, *words], text=True, **place))
    assert len(printed) == 7 and "For a paper: test HM" in printed[-3]
    assert printed[-1] == "blue square\n" and "unseen" in printed[-2]
