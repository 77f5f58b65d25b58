"""Define the rows of each ablation table, as changes to a base configuration."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from protoprop.settings import Settings
from protoprop.support.errors import FieldError, InputError, did_you_mean
from protoprop.training.named_files import without_unread_files
from search.space import Params, Space
from search.space.changes import read_changes


@dataclass(frozen=True)
class AblationRow:
    """A row of an ablation table is a labelled change to the base configuration.

    Args:
        label: The row's name in the table.
        changes: The settings in which it differs from the base.
        needs: A setting, and the number that it must exceed in the base for the change to act.
    """

    label: str
    changes: Params = field(default_factory=dict)
    needs: tuple[str, int] | None = None

    def params(self, base: Params) -> Params:
        """Return the row's configuration.

        Args:
            base: The base configuration, which is not modified.

        Returns:
            The base with the row's changes.
        """
        return base | self.changes

    def unmet_requirement(
        self, base: Params, settings_type: type[Settings] = Settings
    ) -> str | None:
        """Return what the base configuration must supply before this row means anything.

        Args:
            base: The base configuration.
            settings_type: The class of the space's settings, which knows any plug-in methods.

        Returns:
            A phrase such as "pretrained weights", or None if the row can be trained.
        """
        params = self.params(base)
        model = str(params.get("model", Settings.model))
        if self.changes and not self.changes.keys() & settings_type.read_by(model):
            return f"a model that reads {', '.join(self.changes)}"
        needs_word_vectors = model == "cge" or params.get("node_features") == "words"
        if needs_word_vectors and not params.get("word_vectors"):
            return "word vectors (--set word_vectors=FILE)"
        if self.changes.get("freeze", "none") != "none" and params.get("weights") == "none":
            return "pretrained weights"
        if self.changes == {"freeze": "all"} and base.get("freeze") == "all":
            return "a backbone that is fine-tuned"
        if self.changes in (_AS_AUTHORS_CODE, _AS_EQUATIONS) and all(
            _value_in(base, name) == value for name, value in self.changes.items()
        ):
            return "a base configuration that differs from it"
        if self.needs:
            name, minimum = self.needs
            if Settings.check(name, _value_in(base, name)) <= minimum:
                return f"{name} above {minimum}"
        return None


def _value_in(params: Params, name: str) -> Any:
    """Return a setting's value in a configuration, or else its default."""
    return params.get(name, getattr(Settings, name))


def model_title(params: Params) -> str:
    """Return the name under which tables show a configuration's method.

    Args:
        params: The configuration.

    Returns:
        A title such as "ProtoProp", or the value of the `model` setting if the method has none.
    """
    model = str(params.get("model", Settings.model))
    return next((row.label for row in _MODELS if row.changes["model"] == model), model)


_BASE = AblationRow("ProtoProp")  # `choose_tables` renames it after the base's method.
_MODELS = [
    AblationRow("Independent classifiers", {"model": "independent"}),
    AblationRow("CGE", {"model": "cge"}),
    AblationRow("ProtoProp", {"model": "protoprop"}),
]
_AS_AUTHORS_CODE: Params = {
    "class_score": "pooled",
    "cluster_metric": "score",
    "hsic_bandwidth": "median_squared",
    "graph_bias": True,
}
_AS_EQUATIONS: Params = {
    "class_score": "max",
    "cluster_metric": "l2",
    "hsic_bandwidth": "median",
    "graph_bias": False,
}

TABLES: dict[str, list[AblationRow]] = {
    "table2": [
        AblationRow("No independence loss", {"lambda_hsic": 0.0}, needs=("lambda_hsic", 0)),
        AblationRow("Frozen backbone", {"freeze": "all"}),
        _BASE,
        AblationRow(
            "Semantic nodes, no prototypes", {"node_features": "words", "prototype_losses": False}
        ),
        AblationRow("Semantic nodes, with prototypes", {"node_features": "words"}),
    ],
    "table3": [
        AblationRow("Linear kernel", {"hsic_kernel": "linear"}, needs=("lambda_hsic", 0)),
        AblationRow("Cosine similarity", {"similarity": "cosine"}),
        AblationRow("Non-linear GCN", {"graph_activation": "relu"}, needs=("graph_layers", 1)),
        _BASE,
    ],
    "baselines": _MODELS,
    "variants": [
        AblationRow("L2 similarity", {"similarity": "l2"}),
        AblationRow("Multi-scale", {"scales": 3}),
        AblationRow("Attribute-object edges", {"graph_primitive_edges": True}),
        AblationRow("As the authors' code", _AS_AUTHORS_CODE),
        AblationRow("As the paper's equations", _AS_EQUATIONS),
        _BASE,
    ],
}


def choose_tables(
    names: Sequence[str], user_rows: Sequence[str], space: Space, notify: Callable[[str], None]
) -> dict[str, list[AblationRow]]:
    """Return the tables that `--table` and `--row` ask for, or else the paper's Tables 2 and 3.

    Args:
        names: Keys of `TABLES`, in which "2" stands for "table2".
        user_rows: The text of each `--row`. Together they make a table named "rows".
        space: The space whose default configuration is the base.
        notify: A function that shows a message for each row that is left out, because it would
            mean nothing with this base.

    Returns:
        Each table's rows, by its name. Every table has a row for the base.

    Raises:
        InputError: There is no such table, or a row is invalid.
    """
    base = space.default_params()
    base_row = AblationRow(model_title(base))
    if not names and not user_rows:
        names = ["table2", "table3"]
    chosen = {}
    for name in names:
        key = f"table{name}" if name.isdigit() else name
        if key not in TABLES:
            raise InputError(f"--table {name}: no such table. {did_you_mean(key, TABLES)}")
        rows = [
            base_row if row is _BASE or row.label == base_row.label else row for row in TABLES[key]
        ]
        if base_row not in rows:
            rows.append(base_row)
        chosen[key] = rows
    if user_rows:
        parsed = [_parse_row(text, space.settings_class) for text in user_rows]
        chosen["rows"] = [AblationRow("Base configuration"), *parsed]
    for rows in chosen.values():
        for row in list(rows):
            requirement = row.unmet_requirement(base, space.settings_class)
            if requirement:
                notify(f"Left out: {row.label}, which needs {requirement}.")
                rows.remove(row)
    return chosen


def _parse_row(text: str, settings_type: type[Settings]) -> AblationRow:
    flag = f"--row {text!r}"
    changes = read_changes(text, flag)
    try:
        checked = {name: settings_type.check(name, value) for name, value in changes.items()}
    except FieldError as error:
        raise InputError(f"{flag}: {error}") from None
    return AblationRow(text, checked)


def training_identity(space: Space, params: Params, seed: int) -> tuple[int, dict[str, Any]]:
    """Return a value that is equal for two trainings with the same settings and seed.

    Args:
        space: The space that supplies the settings which `params` does not name.
        params: The configuration.
        seed: The random seed.

    Returns:
        The seed and every setting's value, without the name of a file that is never read.

    Raises:
        InputError: The configuration is invalid.
    """
    try:
        return seed, asdict(without_unread_files(space.settings(params)))
    except FieldError as error:
        raise InputError(f"--row: {error}") from None
