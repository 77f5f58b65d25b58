"""The rows of each table, as changes to a base configuration."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from protoprop.settings import Settings
from protoprop.support.errors import FieldError, InputError, did_you_mean
from search.space import Params, Space
from search.space.changes import read_changes


@dataclass(frozen=True)
class Row:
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


_BASE = Row("ProtoProp")  # `choose_tables` names it for the base's model
_MODELS = [
    Row("Independent classifiers", {"model": "independent"}),
    Row("CGE", {"model": "cge"}),
    Row("ProtoProp", {"model": "protoprop"}),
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

TABLES: dict[str, list[Row]] = {
    "table2": [
        Row("No independence loss", {"lambda_hsic": 0.0}, needs=("lambda_hsic", 0)),
        Row("Frozen backbone", {"freeze": "all"}),
        _BASE,
        Row("Semantic nodes, no prototypes", {"node_features": "words", "prototype_losses": False}),
        Row("Semantic nodes, with prototypes", {"node_features": "words"}),
    ],
    "table3": [
        Row("Linear kernel", {"hsic_kernel": "linear"}, needs=("lambda_hsic", 0)),
        Row("Cosine similarity", {"similarity": "cosine"}),
        Row("Non-linear GCN", {"graph_activation": "relu"}, needs=("graph_layers", 1)),
        _BASE,
    ],
    "baselines": _MODELS,
    "variants": [
        Row("L2 similarity", {"similarity": "l2"}),
        Row("Multi-scale", {"scales": 3}),
        Row("Attribute-object edges", {"graph_primitive_edges": True}),
        Row("As the authors' code", _AUTHORS),
        Row("As the paper's equations", _EQUATIONS),
        _BASE,
    ],
}


def choose_tables(
    names: Sequence[str], own_rows: Sequence[str], space: Space, notify: Callable[[str], None]
) -> dict[str, list[Row]]:
    """The tables for `--table` and `--row`; with neither, the paper's two. Each has the base."""
    tables, base = {}, space.priors()
    own = Row(model_title(base))
    for name in names or ([] if own_rows else ["table2", "table3"]):
        key = f"table{name}" if name.isdigit() else name
        if key not in TABLES:
            raise InputError(f"--table {name}: no such table. {did_you_mean(key, TABLES)}")
        rows = [own if row is _BASE or row.label == own.label else row for row in TABLES[key]]
        tables[key] = rows if own in rows else [*rows, own]
    if own_rows:
        parsed = [_parse_row(text, space.known) for text in own_rows]
        tables["rows"] = [Row("Base configuration"), *parsed]
    for rows in tables.values():
        for row in list(rows):
            if need := row.lacks(base, space.known):
                notify(f"Left out: {row.label}, which needs {need}.")
                rows.remove(row)
    return tables


def _parse_row(text: str, known: type[Settings]) -> Row:
    place = f"--row {text!r}"
    changes = read_changes(text, place)
    try:
        return Row(text, {name: known.check(name, value) for name, value in changes.items()})
    except FieldError as error:
        raise InputError(f"{place}: {error}") from None
