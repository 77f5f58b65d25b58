"""What a method declares, as plain data that runs and models store. Nothing here runs a method."""

import ast
import inspect
from collections.abc import Mapping, Sequence, Set
from dataclasses import MISSING, Field, asdict, dataclass, field
from types import NoneType
from typing import Any, ClassVar, Literal, Self, get_args, get_origin, get_type_hints

from protoprop.compat import upgrade_plugin
from protoprop.settings.fields import setting_names
from protoprop.settings.methods import MethodOptions
from protoprop.settings.shared import SharedSettings
from protoprop.support.errors import InputError
from protoprop.support.hashing import sha256_hex

KINDS = {"bool": bool, "int": int, "float": float, "str": str}


class DeclaresSettings:
    """How a method, ours or a user's, states its settings.

    In a user's method, each annotated attribute of a nested class `Options` is a setting. `reads`
    names the others that it uses, beside those of all methods, and then holds both. A search spends
    no trial on the rest.

    A built-in method annotates `settings` with its class from `protoprop.settings.methods`. That
    gives it both `Options` and `reads`, which a user's subclass inherits.
    """

    reads: ClassVar[Set[str]] = frozenset()

    def __init_subclass__(cls) -> None:
        annotation = inspect.get_annotations(cls).get("settings")
        if isinstance(annotation, type) and issubclass(annotation, MethodOptions):
            setattr(cls, "Options", annotation)  # noqa: B010
            cls.reads = annotation.reads
        options = vars(cls).get("Options", object)
        cls.reads = frozenset(cls.reads).union(setting_names(options, ignoring=SharedSettings))


@dataclass(frozen=True)
class SettingSpec:
    """kind: a key of `KINDS`. choices: the values allowed, if they are listed."""

    name: str
    default: Any
    kind: str
    choices: tuple[Any, ...] = ()
    optional: bool = False
    bounds: dict[str, float] = field(default_factory=dict, hash=False)

    @property
    def annotation(self) -> Any:
        kind: Any = Literal[self.choices] if self.choices else KINDS[self.kind]
        return kind | None if self.optional else kind


def options_of(method: type) -> tuple[SettingSpec, ...]:
    """Return the settings in a method's `Options`, and in those of its base classes."""
    settings: dict[str, SettingSpec] = {}
    for base in reversed(method.__mro__):
        if "Options" in vars(base):
            settings |= {setting.name: setting for setting in settings_in(vars(base)["Options"])}
    return tuple(settings.values())


def settings_in(options: type) -> list[SettingSpec]:
    """Describe the settings of one class of options.

    Args:
        options: A method's `Options`, or a subclass of `MethodOptions`.

    Returns:
        Each setting's type, default and bounds.

    Raises:
        InputError: A setting has no default, or a type that a space cannot hold.
    """
    hints = get_type_hints(options)
    names = setting_names(options, ignoring=SharedSettings)
    return [_own_setting(name, options, hints[name]) for name in names]


def _own_setting(name: str, options: type, hint: Any) -> SettingSpec:
    fields = getattr(options, "__dataclass_fields__", {})
    spec: Any = fields.get(name) or getattr(options, name, MISSING)
    default, bounds = (spec.default, dict(spec.metadata)) if isinstance(spec, Field) else (spec, {})
    if default is MISSING:
        raise InputError(f"the setting {name} has no default. Give it one.")
    optional = get_origin(hint) is not Literal and NoneType in get_args(hint)
    arms = [arm for arm in get_args(hint) if arm is not NoneType] if optional else [hint]
    choices = get_args(arms[0]) if get_origin(arms[0]) is Literal else ()
    kinds = {type(choice) for choice in choices} if choices else set(arms)
    if len(arms) > 1 or len(kinds) > 1 or not kinds <= set(KINDS.values()):
        raise InputError(f"the setting {name} must be a bool, int, float, str or Literal.")
    return SettingSpec(name, default, kinds.pop().__name__, choices, optional, bounds)


@dataclass(frozen=True)
class Plugin:
    """name: the value of `model` that means it. member: its class in `source`.

    file: what errors call the source. package: for relative imports, if it is installed.
    reads: those of `METHOD_SETTINGS` that it uses.
    modules: the path and source of each file that it imports and that is not installed.
    """

    name: str
    member: str
    file: str
    source: str
    package: str = ""
    reads: tuple[str, ...] = ()
    settings: tuple[SettingSpec, ...] = ()
    modules: tuple[tuple[str, str], ...] = ()

    @property
    def digest(self) -> str:
        return sha256_hex(self.source)[:16]

    @property
    def imports(self) -> set[str]:
        """The top-level modules that its source imports."""
        names = []
        for node in ast.walk(ast.parse(self.source, self.file)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                names.append(self.package if node.level else node.module or "")
        return {name.partition(".")[0] for name in names if name}

    def to_dict(self) -> dict[str, Any]:
        own = [asdict(setting) | {"choices": list(setting.choices)} for setting in self.settings]
        return asdict(self) | {
            "reads": list(self.reads),
            "settings": own,
            "modules": dict(self.modules),
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        values = upgrade_plugin(values)
        own = tuple(SettingSpec(**s | {"choices": tuple(s["choices"])}) for s in values["settings"])
        modules = tuple(sorted(values["modules"].items()))
        return cls(
            **{**values, "reads": tuple(values["reads"]), "settings": own, "modules": modules}
        )


def require_trust(models: Sequence[str], trusted: bool, place: object) -> None:
    """Every way from a stored run or model to running its code passes through here."""
    if models and not trusted:
        raise InputError(
            f"{place}: using it runs the Python code of {', '.join(models)}. "
            "If you trust that, pass --trust-code (in Python, trust_code=True)."
        )
