"""The rows of each table, as changes to a base configuration."""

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
    """needs: a setting, and the number that the base must exceed for the change to act."""

    label: str
    changes: Params = field(default_factory=dict)
    needs: tuple[str, int] | None = None

    def params(self, base: Params) -> Params:
        return base | self.changes

    def lacks(self, base: Params, known: type[Settings] = Settings) -> str | None:
        """What the base configuration must supply before this row means anything."""
        params = self.params(base)
        model = str(params.get("model", Settings.model))
        if self.changes and not self.changes.keys() & known.read_by(model):
            return f"a model that reads {', '.join(self.changes)}"
        needs_words = model == "cge" or params.get("node_features") == "words"
        if needs_words and not params.get("word_vectors"):
            return "word vectors (--set word_vectors=FILE)"
        if self.changes.get("freeze", "none") != "none" and params.get("weights") == "none":
            return "pretrained weights"
        if self.changes == {"freeze": "all"} and base.get("freeze") == "all":
            return "a backbone that is tuned"
        if self.changes in (_AUTHORS, _EQUATIONS) and all(
            base.get(name, getattr(Settings, name)) == value for name, value in self.changes.items()
        ):
            return "a base that is not so already"
        if self.needs:
            name, floor = self.needs
            if Settings.check(name, base.get(name, getattr(Settings, name))) <= floor:
                return f"{name} above {floor}"
        return None


def model_title(params: Params) -> str:
    model = str(params.get("model", Settings.model))
    return next((row.label for row in _MODELS if row.changes["model"] == model), model)


_BASE = AblationRow("ProtoProp")  # `choose_tables` names it for the base's model
_MODELS = [
    AblationRow("Independent classifiers", {"model": "independent"}),
    AblationRow("CGE", {"model": "cge"}),
    AblationRow("ProtoProp", {"model": "protoprop"}),
]
_AUTHORS: Params = {
    "class_score": "pooled",
    "cluster_metric": "score",
    "hsic_bandwidth": "median_squared",
    "graph_bias": True,
}
_EQUATIONS: Params = {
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
        AblationRow("As the authors' code", _AUTHORS),
        AblationRow("As the paper's equations", _EQUATIONS),
        _BASE,
    ],
}


def choose_tables(
    names: Sequence[str], own_rows: Sequence[str], space: Space, notify: Callable[[str], None]
) -> dict[str, list[AblationRow]]:
    """The tables for `--table` and `--row`; with neither, the paper's two. Each has the base."""
    tables, base = {}, space.default_params()
    own = AblationRow(model_title(base))
    for name in names or ([] if own_rows else ["table2", "table3"]):
        key = f"table{name}" if name.isdigit() else name
        if key not in TABLES:
            raise InputError(f"--table {name}: no such table. {did_you_mean(key, TABLES)}")
        rows = [own if row is _BASE or row.label == own.label else row for row in TABLES[key]]
        tables[key] = rows if own in rows else [*rows, own]
    if own_rows:
        parsed = [_parse_row(text, space.known) for text in own_rows]
        tables["rows"] = [AblationRow("Base configuration"), *parsed]
    for rows in tables.values():
        for row in list(rows):
            if need := row.lacks(base, space.known):
                notify(f"Left out: {row.label}, which needs {need}.")
                rows.remove(row)
    return tables


def _parse_row(text: str, known: type[Settings]) -> AblationRow:
    place = f"--row {text!r}"
    changes = read_changes(text, place)
    try:
        return AblationRow(
            text, {name: known.check(name, value) for name, value in changes.items()}
        )
    except FieldError as error:
        raise InputError(f"{place}: {error}") from None


def training_identity(space: Space, params: Params, seed: int) -> tuple[int, dict[str, Any]]:
    try:
        return seed, asdict(without_unread_files(space.settings(params)))
    except FieldError as error:
        raise InputError(f"--row: {error}") from None
