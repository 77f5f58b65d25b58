"""The declarations of methods and their settings, as plain data that runs and models store.

A plug-in is a user's own method. Nothing in this module runs its code.
"""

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

_TYPES_BY_NAME = {"bool": bool, "int": int, "float": float, "str": str}


class DeclaresSettings:
    """The base class through which a method, built in or a user's, declares its settings.

    In a user's method, each annotated attribute of a nested class `Options` is a setting.

    A built-in method annotates `settings` with its class from `protoprop.settings.methods`. That
    gives it both `Options` and `reads`, which a user's subclass inherits.

    Attributes:
        reads: The names of the settings that the method uses, besides those that all methods do.
            A subclass lists the existing ones that it needs, and those of its `Options` are added
            when it is defined. A search spends no trial on a setting that is not read.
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
    """The declaration of one setting of a method.

    Args:
        name: The setting's name.
        default: Its default value.
        kind: The name of its type, or of its choices' type: "bool", "int", "float" or "str".
        choices: The values allowed, or an empty tuple if any value of the type is.
        optional: Whether None is allowed too.
        bounds: The bounds that `option` was given, by keyword.
    """

    name: str
    default: Any
    kind: str
    choices: tuple[Any, ...] = ()
    optional: bool = False
    bounds: dict[str, float] = field(default_factory=dict, hash=False)

    @property
    def annotation(self) -> Any:
        """The type annotation that declares such a setting, as for a dataclass field."""
        value_type: Any = Literal[self.choices] if self.choices else _TYPES_BY_NAME[self.kind]
        return (value_type | None) if self.optional else value_type


def options_of(method: type) -> tuple[SettingSpec, ...]:
    """Describe the settings in a method's `Options`, and in those of its base classes.

    Args:
        method: The method's model class.

    Returns:
        Each setting's declaration. Of two with the same name, the subclass's is taken.

    Raises:
        InputError: If a setting has no default, or a type that a space cannot hold.
    """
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
        InputError: If a setting has no default, or a type that a space cannot hold.
    """
    hints = get_type_hints(options)
    names = setting_names(options, ignoring=SharedSettings)
    return [_describe_setting(name, options, hints[name]) for name in names]


def _describe_setting(name: str, options: type, hint: Any) -> SettingSpec:
    # If the user made `Options` a dataclass, its attributes hold the defaults without the bounds.
    dataclass_fields = getattr(options, "__dataclass_fields__", {})
    declared: Any = dataclass_fields.get(name) or getattr(options, name, MISSING)
    if isinstance(declared, Field):
        default = declared.default
        bounds = dict(declared.metadata)
    else:
        default = declared
        bounds = {}
    if default is MISSING:
        raise InputError(f"the setting {name} has no default. Give it one.")

    optional = get_origin(hint) is not Literal and NoneType in get_args(hint)
    members = [hint]
    if optional:
        members = [member for member in get_args(hint) if member is not NoneType]
    choices = get_args(members[0]) if get_origin(members[0]) is Literal else ()
    types = {type(choice) for choice in choices} if choices else set(members)
    if len(members) > 1 or len(types) > 1 or not types <= set(_TYPES_BY_NAME.values()):
        raise InputError(f"the setting {name} must be a bool, int, float, str or Literal.")
    return SettingSpec(
        name, default, kind=types.pop().__name__, choices=choices, optional=optional, bounds=bounds
    )


@dataclass(frozen=True)
class Plugin:
    """A user's own method, with its source code and the settings that it declares.

    Args:
        name: The value of the setting `model` that selects it, such as "mine.py:Mine".
        member: The name of its model class in `source`.
        file: The source file's name, which error messages show.
        source: The text of that file.
        package: The package for its relative imports if it is installed, and otherwise empty.
        reads: The names among `METHOD_SETTINGS` that it uses.
        settings: The settings that it adds, or declares differently from a built-in method.
        modules: The path and source of each file that it imports and that is not installed.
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
        """The first 16 hexadecimal digits of the SHA-256 of `source`."""
        return sha256_hex(self.source)[:16]

    @property
    def imports(self) -> set[str]:
        """The names of the top-level modules that `source` imports."""
        names = []
        for node in ast.walk(ast.parse(self.source, self.file)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                is_relative = node.level > 0
                names.append(self.package if is_relative else (node.module or ""))
        return {name.partition(".")[0] for name in names if name}

    def to_dict(self) -> dict[str, Any]:
        """Return the plug-in as plain data, which JSON and YAML can hold."""
        settings = [
            asdict(setting) | {"choices": list(setting.choices)} for setting in self.settings
        ]
        return asdict(self) | {
            "reads": list(self.reads),
            "settings": settings,
            "modules": dict(self.modules),
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Rebuild a stored plug-in, without running its code.

        Args:
            values: What `to_dict` returned, in this or an earlier release.

        Returns:
            The plug-in.
        """
        values = upgrade_plugin(values)
        settings = tuple(
            SettingSpec(**(stored | {"choices": tuple(stored["choices"])}))
            for stored in values["settings"]
        )
        modules = tuple(sorted(values["modules"].items()))
        converted = {"reads": tuple(values["reads"]), "settings": settings, "modules": modules}
        return cls(**{**values, **converted})


def require_trust(models: Sequence[str], trusted: bool, place: object) -> None:
    """Refuse to go on to stored Python code, unless the user has said that they trust it.

    Every route from a stored run or model to running its code must call this first.

    Args:
        models: The names of the plug-ins whose code would run. With none, no trust is needed.
        trusted: Whether the user gave `--trust-code` or `trust_code=True`.
        place: The file or folder that holds the code, for the message.

    Raises:
        InputError: If there is code to run, and it is not trusted.
    """
    if models and not trusted:
        raise InputError(
            f"{place}: using it runs the Python code of {', '.join(models)}. "
            "If you trust that, pass --trust-code (in Python, trust_code=True)."
        )
