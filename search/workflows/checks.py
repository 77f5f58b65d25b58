"""These checks run on the driver, so that a mistake is found before any trial starts."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from protoprop.backbones import BACKBONE_SETTINGS
from protoprop.backbones.sources import DownloadError, fetch_weights
from protoprop.data import Vocabulary
from protoprop.settings import COUPLED_SETTINGS, Settings
from protoprop.support.errors import InputError
from search.cluster.requirements import variants_naming_files
from search.space import Space
from search.state.records import Evaluation, Trial

# With more networks than this, only the default configuration's is built before the search.
_MAX_CHECKED_BACKBONES = 4


def unavailable_backbones(space: Space, notify: Callable[[str], None]) -> list[str]:
    """Download the weights of each backbone that is searched, and return those that fail.

    Args:
        space: The search space.
        notify: A function that shows a note for each backbone that is left out.

    Returns:
        The names of the backbones whose weights cannot be downloaded.

    Raises:
        InputError: None is available, or one that is a path on this machine is missing.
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
    """Build the space's backbones, to check that their pretrained weights fit them.

    Args:
        space: The search space. If it has more than four different networks, only the default
            configuration's is built.

    Raises:
        InputError: A backbone cannot be built, or its weights are missing or do not fit.
    """
    variants = list(itertools.islice(space.variants(BACKBONE_SETTINGS), _MAX_CHECKED_BACKBONES + 1))
    if len(variants) > _MAX_CHECKED_BACKBONES:
        variants = list(space.variants(()))
    for settings in variants:
        if settings.weights != "none" or settings.backbone not in ("small", "resnet18"):
            from protoprop.backbones.build import build_backbone

            build_backbone(settings, space.data.with_image_size_of(settings).image_size)


def backbone_sizes(space: Space, downloaded: bool = True) -> dict[str, int]:
    """Count the parameters of each backbone that is searched.

    Args:
        space: The search space.
        downloaded: Whether the weights are on this machine, so that their file's header can give
            the count. Otherwise each network is built with random weights.

    Returns:
        Each backbone's approximate number of parameters, by its name.
    """
    from protoprop.backbones.build import count_parameters

    return {
        settings.backbone: count_parameters(settings, space.data.image_size, downloaded)
        for settings in space.variants(["backbone"])
    }


def check_methods(space: Space, vocabulary: Vocabulary) -> None:
    """Check that each of the space's methods can learn these labels, and has any text tower.

    Args:
        space: The search space.
        vocabulary: The data's labels.

    Raises:
        InputError: A method cannot learn several attribute columns, or lacks the text tower that
            it needs.
    """
    for settings in variants_naming_files(space):
        if vocabulary.column_sizes or settings.uses_text_features:
            from protoprop.methods import registry, text_features

            registry.model_class(settings).check_attribute_columns(settings.model, vocabulary)
            if settings.uses_text_features:
                text_features.check_text_settings(settings)


def check_plugins(space: Space, vocabulary: Vocabulary) -> None:
    """Try out each of the user's own methods in the space.

    Each is tried at the default configuration, and with each listed value of its own settings.

    Args:
        space: The search space.
        vocabulary: The data's labels.

    Raises:
        InputError: A method fails its check.
    """
    plugin_settings = [setting.name for plugin in space.plugins for setting in plugin.settings]
    variants: list[Settings] = []
    for name in ("model", *plugin_settings):
        variants += space.variants((*COUPLED_SETTINGS, name))
    for settings in dict.fromkeys(variants):
        if settings.plugin:
            from protoprop.methods.plugins.check import check_method

            check_method(settings, space.data.with_image_size_of(settings).image_size, vocabulary)


def check_sampler(space: Space) -> None:
    """Try out a user's own sampler, if the space names one, so that it fails before any training.

    It is asked for the trial after the default configuration, which gets a made-up score.

    Args:
        space: The search space.
    """
    if space.has_custom_sampler:
        from search.strategy.sampling.proposer import Proposer

        made_up = Evaluation(1.0, {space.metric.key: 0.5, "auc_exact": 0.5})
        default_trial = Trial(0, space.default_params(), state="complete", evaluations=[made_up])
        Proposer(space, ()).propose([default_trial])


def check_new_space(space: Space) -> None:
    """Refuse in a new search the options that only a resumed run may keep.

    Args:
        space: The space of a search that has no results yet.

    Raises:
        InputError: It uses the retired `guided` sampler, or fails `check_world`.
    """
    if space.sampler == "guided":
        raise InputError(
            "sampler: guided has given way to surrogate, which did better at every budget that we "
            "measured. Remove the key, or write sampler: surrogate."
        )
    for settings in space.variants(["known_pairs"]):
        check_world(settings)


def check_world(settings: Settings) -> None:
    """Refuse to validate in the open world a model that trains on the test's list of pairs.

    Args:
        settings: The configuration.

    Raises:
        InputError: It has both `known_pairs: listed` and `world: open`.
    """
    if settings.known_pairs == "listed" and settings.world == "open":
        raise InputError(
            "known_pairs: listed trains on the test's list, so it is no open world. "
            "Add --set known_pairs=all."
        )


def require_same_files(
    recorded: Mapping[str, str], configurations: Sequence[Settings], vocabulary: Vocabulary
) -> None:
    """Refuse to train again from other pretrained weights or word vectors than were recorded.

    Args:
        recorded: The files' checksums from the first training. A file with none is not checked.
        configurations: The configurations that are to be trained. Their files are fetched.
        vocabulary: The labels, whose word vectors are the only ones that count.

    Raises:
        InputError: A file has changed.
    """
    from protoprop.training.named_files import changed_files, file_digests

    changed = changed_files(recorded, file_digests(configurations, vocabulary))
    if changed:
        raise InputError(
            f"the {' and the '.join(changed)} changed since this model was trained. Put that back, "
            "or start a new search."
        )


def check_distinct_labels(variants: Iterable[Settings], vocabulary: Vocabulary) -> None:
    """Refuse labels that a text tower cannot tell apart.

    Args:
        variants: The configurations. Those that use no text tower are skipped.
        vocabulary: The data's labels.

    Raises:
        InputError: Two labels get the same text features.
    """
    for settings in variants:
        if settings.uses_text_features:
            from protoprop.methods.text_features import require_distinct_features

            require_distinct_features(settings, vocabulary)
