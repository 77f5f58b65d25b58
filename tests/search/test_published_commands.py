"""The commands, Python and space files that the README, the manual and the reports show."""

import ast
import inspect
import pkgutil
import re
import shlex

import pytest
from typer.main import get_command

import protoprop
import search
from protoprop.settings import BUILTIN_ROOT
from search.cli import app
from search.space import load_space
from search.space.changes import read_changes, with_changes
from search.workflows.ablations.rows import choose_tables
from tests.search.commands import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("reports/**/README.md")])
# The pages give these variables the same meaning throughout.
VARIABLES = {
    "protoprop": protoprop,
    "search": search,
    "run": search.SearchRun,
    "model": protoprop.Predictor,
}
_COMMAND = re.compile(r"^\s*(protoprop|python search/run\.py) (.*)", re.MULTILINE)
_SCRIPT = re.compile(r"\bpython ([\w/]+\.py)")


def blocks(language):
    """Yield each page with the code of each of its blocks in that language."""
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for code in re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            yield page.relative_to(ROOT).as_posix(), code


def commands():
    for page, code in blocks("sh"):
        for program, rest in _COMMAND.findall(code.replace("\\\n", " ")):
            arguments = shlex.split(rest, comments=True)
            yield page, arguments if program == "protoprop" else ["search", *arguments]


def cases(pairs):
    return [pytest.param(value, id=page) for page, value in pairs]


def parse(arguments):
    """Return the values of a command's flags, as the real command line reads them."""
    command = get_command(app)
    while hasattr(command, "commands"):
        name, *arguments = arguments
        command = command.commands[name]
    return command.make_context(name, arguments).params


@pytest.mark.parametrize("arguments", cases(commands()))
def test_each_command_parses_and_names_a_space_that_loads(arguments, monkeypatch):
    monkeypatch.chdir(ROOT)
    flags = parse(arguments)
    source = flags.get("source") or flags.get("space")
    if source is None:
        return
    limits = {key: flags.get(key) for key in ("trials", "budget")}
    for model in ",".join(flags.get("models") or ()).split(","):
        changes = [*(flags["overrides"] or ()), *([f"model={model}"] if model else ())]
        space = load_space(source, changes, data=BUILTIN_ROOT, **limits)
    for text in flags.get("tries") or ():
        with_changes(space, space.default_params(), read_changes(text, "--try"), "--try")
    if arguments[0] == "ablate":
        assert choose_tables(flags["table"] or (), flags["row"] or (), space, print)


def test_no_command_escapes_by_the_language_of_its_block():
    shown = sum(
        len(
            re.findall(
                r"^(protoprop \w+ |python search/run)", page.read_text("utf-8"), re.MULTILINE
            )
        )
        for page in PAGES
    )
    assert len(list(commands())) >= shown > 0


def test_each_script_exists():
    for page in PAGES:
        for script in _SCRIPT.findall(page.read_text(encoding="utf-8")):
            assert (ROOT / script).is_file(), page


@pytest.mark.parametrize("code", cases(blocks("python")))
def test_each_python_block_compiles_and_uses_names_that_exist(code):
    compile(code, "the block", "exec")
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] in VARIABLES:
            for alias in node.names:
                pkgutil.resolve_name(f"{node.module}:{alias.name}")
        elif isinstance(node, ast.Call):
            function = our_attribute(node.func, code)
            if function:
                keywords = dict.fromkeys(keyword.arg for keyword in node.keywords)
                inspect.signature(function).bind_partial(*node.args, **keywords)
        else:
            our_attribute(node, code)


def our_attribute(node, code):
    """Return what an expression such as `search.tune` names, or None if it is not about ours."""
    if not (isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)):
        return None
    owner = VARIABLES.get(node.value.id)
    if owner is None or "import mlflow" in code:  # There, `model` is MLflow's wrapper.
        return None
    return getattr(owner, node.attr)


@pytest.mark.parametrize(
    "text", cases((page, text) for page, text in blocks("yaml") if "parameters:" in text)
)
def test_each_space_file_loads(text, tmp_path):
    file = tmp_path / "shown.yaml"
    file.write_text(text, encoding="utf-8")
    load_space(file, data=BUILTIN_ROOT)
