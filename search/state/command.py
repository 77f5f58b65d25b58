"""The command that resumes a run, from wherever the run and its reader now are."""

import ast
import shlex
from pathlib import Path

from search.state.records import Run


def resume_command(run: Run) -> str:
    """The last launch's, with `--out` naming this folder, in a directory where its paths hold."""
    command, folder = run.launches[-1].command, run.folder.resolve()
    try:
        if command.startswith("search.tune("):
            return _call_with_out(command, folder)
        if command.startswith("search.open_run("):
            return command
        words = shlex.split(command)
    except (SyntaxError, ValueError):  # masking a credential has cut a quote
        return command
    directory = _directory(run, folder, _value(words, "--space"))
    if words[1:2] in (["search"], ["ablate"]):  # the others' --out holds several runs
        out = folder.relative_to(directory) if folder.is_relative_to(directory) else folder
        words = [*_without(words, "--out"), "--out", str(out)]
    move = "" if directory == Path.cwd() else f"cd {shlex.quote(str(directory))} && "
    return move + shlex.join(words)


def _call_with_out(text: str, folder: Path) -> str:
    call = ast.parse(text, mode="eval").body
    assert isinstance(call, ast.Call)
    call.keywords = [keyword for keyword in call.keywords if keyword.arg != "out"]
    call.keywords.append(ast.keyword("out", ast.Constant(str(folder))))
    return ast.unparse(call)


def _directory(run: Run, folder: Path, space: str | None) -> Path:
    """Where the launch began or, if the whole project has moved, where that is now."""
    began = Path(run.launches[-1].directory or Path.cwd())
    root = Path(run.space.data.root)
    named = [Path(space)] if space and not Path(space).is_absolute() else []
    named += [root.relative_to(began)] if root.is_relative_to(began) else []

    def found(place: Path) -> int:
        return sum((place / path).exists() for path in named)

    # A run that has left the directory has most likely taken its project along.
    around = [] if folder.is_relative_to(began) else [p for p in folder.parents if found(p)]
    return max((p for p in (*around, began, Path.cwd()) if p.is_dir()), key=found)


def _value(words: list[str], flag: str) -> str | None:
    values = [words[i + 1] for i, word in enumerate(words[:-1]) if word == flag]
    values += [word.partition("=")[2] for word in words if word.startswith(f"{flag}=")]
    return values[-1] if values else None


def _without(words: list[str], flag: str) -> list[str]:
    return [
        word
        for before, word in zip(["", *words], words, strict=False)
        if flag not in (before, word.partition("=")[0])
    ]
