"""What ruff cannot check: that a public function's docstring has Args and Returns at all."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = sorted(path for name in ("protoprop", "search") for path in (ROOT / name).rglob("*.py"))
# A command's docstring is its help text, and each of its flags has a help of its own.
COMMANDS = ROOT / "search" / "cli"
# An override is described by the method that it overrides, and a property as an attribute.
EXEMPT = {"override", "overload", "property", "cached_property"}


def public_functions(node):
    for child in node.body:
        if not getattr(child, "name", "_").startswith("_"):
            if isinstance(child, ast.ClassDef):
                yield from public_functions(child)
            elif not EXEMPT & {ast.unparse(decorator) for decorator in child.decorator_list}:
                yield child


def missing_sections(function):
    text = ast.get_docstring(function) or ""
    given = [arg.arg for arg in ast.walk(function.args) if isinstance(arg, ast.arg)]
    if not set(given) - {"self", "cls"}:
        return []  # its summary can say all
    missing = [] if "Args:" in text else ["Args"]
    is_context = "contextmanager" in map(ast.unparse, function.decorator_list)
    gives_value = ast.unparse(function.returns) not in ("None", "NoReturn") and not is_context
    if gives_value and "Returns:" not in text and "Yields:" not in text:
        missing.append("Returns")
    return missing


@pytest.mark.parametrize(
    "package",
    sorted({path.parent for path in SOURCES} - {COMMANDS}),
    ids=lambda path: path.relative_to(ROOT).as_posix(),
)
def test_each_public_function_describes_its_arguments_and_its_result(package):
    lacking = [
        f"{path.relative_to(ROOT)}:{function.lineno} {function.name}: {missing}"
        for path in package.glob("*.py")
        for function in public_functions(ast.parse(path.read_text(encoding="utf-8")))
        if (missing := missing_sections(function))
    ]
    assert not lacking, "\n".join(lacking)
