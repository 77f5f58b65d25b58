"""The settings that our own methods declare, read from their source.

Importing a method imports torch, for which reading a space or a journal must not wait. So of each
class only the declarations are run. They may use `Literal`, `option`, the file's plain constants
and the `reads` of a class that comes earlier.
"""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from protoprop.settings.fields import option
from protoprop.settings.own_method import Declaring

_FOLDER = Path(__file__).parents[1] / "methods"
_FIRST = "base.py", "protoprop/model.py", "baselines/base.py", "baselines/linear.py"


def built_in_methods() -> dict[str, type[Declaring]]:
    """Each `model_name` -> a stand-in for its class, of the same module and name."""
    known: dict[str, Any] = {"Declaring": Declaring, "Literal": Literal, "option": option}
    files = [_FOLDER / name for name in _FIRST] + sorted(_FOLDER.glob("baselines/[a-z]*.py"))
    for file in dict.fromkeys(files):
        parts = file.relative_to(_FOLDER).with_suffix("").parts
        known["__name__"] = ".".join(("protoprop", "methods", *parts))
        for node in _stand_ins(ast.parse(file.read_bytes(), file), known):
            exec(compile(ast.Module([node], []), file, "exec"), known)
    classes = (value for value in known.values() if isinstance(value, type))
    return {vars(cls)["model_name"]: cls for cls in classes if "model_name" in vars(cls)}


def _stand_ins(module: ast.Module, known: dict[str, Any]) -> Iterator[ast.stmt]:
    for node in module.body:
        match node:
            case ast.Assign(value=ast.Constant()):
                yield node
            case ast.ClassDef() if any(ast.unparse(base) in known for base in node.bases):
                node.bases = [base for base in node.bases if ast.unparse(base) in known]
                node.body = list(filter(_declares, node.body)) or ast.parse("pass").body
                yield node


def _declares(statement: ast.stmt) -> bool:
    match statement:
        case ast.ClassDef("Options") | ast.Assign([ast.Name("model_name" | "reads")]):
            return True
        case ast.AugAssign(ast.Name("reads")) | ast.AnnAssign(ast.Name("reads")):
            return True
    return False
