"""Which images are copies of one photograph: identical files, and near-duplicates.

Joining two distinct images of one label costs little, as they only stay on one side of a split.
Joining labels costs much: an image of an unseen pair then keeps the other from training. So the
rule `similar` is generous within a label, and strict across labels. docs/data.md has its figures.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from protoprop.data.images.scan import ImageInfo, read_scan_cache, write_scan_cache
from protoprop.data.images.signatures import loose_near_duplicates, strict_near_duplicates
from protoprop.settings.data import CopyRule
from protoprop.support.hashing import short_hash

# More images than this within twice the strict tolerance are look-alikes, and not copies.
_MOST_COPIES, _NEIGHBOURHOOD = 8, 2
# Within a label a larger set, such as a burst of frames, stays whole if it leaves enough to split.
_LARGEST_SHARE = 1 / 3
_VERSION = 1

_Link = tuple[int, int]


def duplicate_ids(
    findings: Sequence[ImageInfo], labels: Sequence[str], rule: CopyRule
) -> list[str]:
    """Return for each image a name that its copies share.

    Args:
        findings: The images, from a scan that compares them unless the rule is `identical`.
        labels: For each image, a text that stands for all its labels.
        rule: `data.copies`.

    Returns:
        The least digest among each image's copies, which no move or renaming changes. An image
        that cannot be read has "".
    """
    compared = rule != "identical"
    signatures = sorted(
        {finding.signature for finding in findings if compared and finding.signature}
    )
    places = {look: place for place, look in enumerate(signatures)}
    by_label: dict[str, set[int]] = defaultdict(set)
    for finding, label in zip(findings, labels, strict=True):
        if finding.signature in places:
            by_label[label].add(places[finding.signature])
    sets = (
        _sets_of_copies(signatures, sorted(map(sorted, by_label.values())), rule)
        if signatures
        else []
    )

    keys = [sets[places[f.signature]] if f.signature in places else f.digest for f in findings]
    least: dict[int | str, str] = {}
    for key, finding in zip(keys, findings, strict=True):
        least[key] = min(least.get(key, finding.digest), finding.digest)
    return [least[key] for key in keys]


def connected_components(count: int, links: Iterable[_Link]) -> list[int]:
    """Return for each of `count` nodes a number that it shares with all that it is linked to."""
    from scipy.sparse import coo_array, csgraph

    ends = np.array(list(links), dtype=np.int64).reshape(-1, 2).T
    graph = coo_array((np.ones(ends.shape[1]), ends), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1].tolist()


def _sets_of_copies(signatures: list[str], labelled: list[list[int]], rule: CopyRule) -> list[int]:
    memory = f"copies-{short_hash(_VERSION, rule, signatures, labelled)}.json.gz"
    sets = read_scan_cache(memory)
    if sets is None:
        strict = list(strict_near_duplicates(signatures))
        links = strict if rule == "alike" else _similar(signatures, labelled, strict)
        sets = connected_components(len(signatures), links)
        write_scan_cache(memory, sets)
    return sets


def _similar(
    signatures: list[str], labelled: list[list[int]], strict: list[_Link]
) -> Iterator[_Link]:
    around = connected_components(
        len(signatures), strict_near_duplicates(signatures, slack=_NEIGHBOURHOOD)
    )
    crowd = Counter(around)
    crowded: dict[int, list[int]] = defaultdict(list)
    for one, other in strict:
        if crowd[around[one]] <= _MOST_COPIES:
            yield one, other
        else:
            crowded[one].append(other)
    for members in (members for members in labelled if len(members) > 1):
        yield from _bursts(members, crowded)
        for one, other in loose_near_duplicates([signatures[member] for member in members]):
            yield members[one], members[other]


def _bursts(members: list[int], crowded: dict[int, list[int]]) -> Iterator[_Link]:
    """Yield the strict links within one label, but for those of a set that is much of the label."""
    places = {member: place for place, member in enumerate(members)}
    links = [
        (places[one], places[other])
        for one in members
        for other in crowded.get(one, ())
        if other in places
    ]
    sets = connected_components(len(members), links) if links else []
    sizes = Counter(sets)
    for one, other in links:
        if sizes[sets[one]] <= _LARGEST_SHARE * len(members):
            yield members[one], members[other]
