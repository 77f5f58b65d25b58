"""What is tried on the driver, so that a mistake is found before any trial."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from protoprop.backbones import SHAPING
from protoprop.backbones.sources import DownloadError, fetch_weights
from protoprop.data import Vocabulary
from protoprop.settings import COUPLED, Settings
from protoprop.support.errors import InputError
from search.cluster.requirements import variants_naming_files
from search.space import Space
from search.state.records import Evaluation, Trial

# With more networks than this, only the default configuration's is built before the search.
_MOST_CHECKED = 4


def unavailable_backbones(space: Space, notify: Callable[[str], None]) -> list[str]:
    """Download the weights of each backbone that is searched, and return those that cannot be had.

    Raises:
        InputError: None can be had, or one that is a path on this machine is missing.
    """
    variants = {settings.backbone: settings for settings in space.variants(["backbone"])}
    errors = {}
    for name, settings in variants.items():
        try:
            fetch_weights(settings)
        except DownloadError as error:
            errors[name] = error
    if len(errors) == len(variants):
        raise next(iter(errors.values()))
    for name, cause in errors.items():
        notify(f"Note: {name} is left out of this search. {cause}")
    return list(errors)


def check_backbones(space: Space) -> None:
    """Try the weights on their backbones."""
    variants = list(itertools.islice(space.variants(SHAPING), _MOST_CHECKED + 1))
    for settings in variants if len(variants) <= _MOST_CHECKED else space.variants(()):
        if settings.weights != "none" or settings.backbone not in ("small", "resnet18"):
            from protoprop.backbones.build import build_backbone

            build_backbone(settings, space.data.sized_for(settings).image_size)


def backbone_sizes(space: Space, downloaded: bool = True) -> dict[str, int]:
    """Return each backbone's number of parameters. downloaded: whether its weights are here."""
    from protoprop.backbones.build import count_parameters

    return {
        settings.backbone: count_parameters(settings, space.data.image_size, downloaded)
        for settings in space.variants(["backbone"])
    }


def check_methods(space: Space, vocabulary: Vocabulary) -> None:
    """Whether each can learn these labels, and has the text tower that it needs."""
    for settings in variants_naming_files(space):
        if vocabulary.column_sizes or settings.uses_text:
            from protoprop.methods import registry, text_features

            registry.model_class(settings).require_fit(settings.model, vocabulary)
            if settings.uses_text:
                text_features.check(settings)


def check_plugins(space: Space, vocabulary: Vocabulary) -> None:
    """Tries each plug-in at the priors, and with each listed value of its own settings."""
    own = [setting.name for plugin in space.plugins for setting in plugin.settings]
    variants = (s for name in ("model", *own) for s in space.variants((*COUPLED, name)))
    for settings in dict.fromkeys(variants):
        if settings.plugin:
            from protoprop.methods.plugins.check import check_method

            check_method(settings, space.data.sized_for(settings).image_size, vocabulary)


def check_sampler(space: Space) -> None:
    """Asks a user's sampler for the trial after the priors, which get a made-up score."""
    if space.own_sampler:
        from search.strategy.sampling.proposer import Proposer

        score = Evaluation(1.0, {space.metric.key: 0.5, "auc_exact": 0.5})
        priors = Trial(0, space.default_params(), state="complete", evaluations=[score])
        Proposer(space, ()).propose([priors])


def check_new(space: Space) -> None:
    """Refuses what only a run that has begun may go on with."""
    if space.sampler == "guided":
        raise InputError(
            "sampler: guided has given way to surrogate, which did better at every budget that we "
            "measured. Remove the key, or write sampler: surrogate."
        )
    for settings in space.variants(["known_pairs"]):
        check_world(settings)


def check_world(settings: Settings) -> None:
    """Refuse to validate in the open world a model that trains on the test's list of pairs."""
    if settings.known_pairs == "listed" and settings.world == "open":
        raise InputError(
            "known_pairs: listed trains on the test's list, so it is no open world. "
            "Add --set known_pairs=all."
        )


def require_same_files(
    recorded: Mapping[str, str], configurations: Sequence[Settings], vocabulary: Vocabulary
) -> None:
    """Refuse to train again from other weights or word vectors than those that were recorded."""
    from protoprop.training.named_files import changed_files, file_digests

    if changed := changed_files(recorded, file_digests(configurations, vocabulary)):
        raise InputError(
            f"the {' and the '.join(changed)} changed since this model was trained. Put that back, "
            "or start a new search."
        )


def check_texts(variants: Iterable[Settings], vocabulary: Vocabulary) -> None:
    """Refuse labels that a text tower cannot tell apart."""
    for settings in variants:
        if settings.uses_text:
            from protoprop.methods.text_features import require_distinct

            require_distinct(settings, vocabulary)
