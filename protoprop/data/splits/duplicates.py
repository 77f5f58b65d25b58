"""Finding the images that are duplicates of each other: identical files, and near-duplicates.

Wrongly joining two distinct images of one label costs little, as they only stay in one split.
Joining images of different labels costs much: an image of an unseen pair then keeps the other from
training. So the rule `similar` is generous within a label, and strict across labels.
docs/splits.md describes it, and docs/performance.md has its figures.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from protoprop.data.images.scan import ImageInfo, read_scan_cache, write_scan_cache
from protoprop.data.images.signatures import loose_near_duplicates, strict_near_duplicates
from protoprop.settings.data import DuplicateRule
from protoprop.support.hashing import short_hash

# If more images than this are connected at twice the strict tolerance, they are look-alikes, such
# as product shots on white, and not duplicates.
_MAX_DUPLICATES = 8
_LOOK_ALIKE_SLACK = 2
# Within a label, a larger set such as a burst of frames still stays together if it is no more than
# this fraction of the label's images, which leaves enough to split.
_MAX_BURST_SHARE = 1 / 3
_VERSION = 1

_Link = tuple[int, int]


def duplicate_ids(
    infos: Sequence[ImageInfo], labels: Sequence[str], rule: DuplicateRule
) -> list[str]:
    """Return for each image an id that it shares with its duplicates, and with no other image.

    The search for near-duplicates is cached on disk.

    Args:
        infos: The images, as `scan_for_duplicates` returns them for the same rule.
        labels: For each image, a string that stands for all its labels, such as its `label_key`.
        rule: The value of `data.copies`. "identical" joins only identical files, "alike" also
            strict near-duplicates, and "similar" also loose ones within a label.

    Returns:
        The smallest checksum among each image's duplicates, which no move or renaming of files
        changes. An image that cannot be read has "".
    """
    signatures = []
    if rule != "identical":
        signatures = sorted({info.signature for info in infos if info.signature})
    signature_indices = {signature: index for index, signature in enumerate(signatures)}
    members_by_label: dict[str, set[int]] = defaultdict(set)
    for info, label in zip(infos, labels, strict=True):
        if info.signature in signature_indices:
            members_by_label[label].add(signature_indices[info.signature])
    components = []
    if signatures:
        label_members = sorted(map(sorted, members_by_label.values()))
        components = _near_duplicate_components(signatures, label_members, rule)

    def duplicate_key(info: ImageInfo) -> int | str:
        if info.signature in signature_indices:
            return components[signature_indices[info.signature]]
        return info.digest

    keys = [duplicate_key(info) for info in infos]
    smallest_digest: dict[int | str, str] = {}
    for key, info in zip(keys, infos, strict=True):
        smallest_digest[key] = min(smallest_digest.get(key, info.digest), info.digest)
    return [smallest_digest[key] for key in keys]


def connected_components(count: int, links: Iterable[_Link]) -> list[int]:
    """Find the connected components of an undirected graph.

    Args:
        count: The number of nodes, which are numbered from 0.
        links: The edges, each as the numbers of two nodes.

    Returns:
        The number of each node's component.
    """
    from scipy.sparse import coo_array, csgraph

    endpoints = np.array(list(links), dtype=np.int64).reshape(-1, 2).T
    graph = coo_array((np.ones(endpoints.shape[1]), endpoints), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1].tolist()


def _near_duplicate_components(
    signatures: list[str], label_members: list[list[int]], rule: DuplicateRule
) -> list[int]:
    """Return for each signature a number that its near-duplicates share, from the cache if it can.

    `label_members` has, for each label, the indices of its images' signatures.
    """
    cache_name = f"copies-{short_hash(_VERSION, rule, signatures, label_members)}.json.gz"
    components = read_scan_cache(cache_name)
    if components is None:
        strict = list(strict_near_duplicates(signatures))
        links = strict if rule == "alike" else _similar_links(signatures, label_members, strict)
        components = connected_components(len(signatures), links)
        write_scan_cache(cache_name, components)
    return components


def _similar_links(
    signatures: list[str], label_members: list[list[int]], strict_links: list[_Link]
) -> Iterator[_Link]:
    """Yield the strict links that are not between look-alikes, and each label's own links."""
    neighbourhoods = connected_components(
        len(signatures), strict_near_duplicates(signatures, slack=_LOOK_ALIKE_SLACK)
    )
    neighbourhood_sizes = Counter(neighbourhoods)
    look_alikes: dict[int, list[int]] = defaultdict(list)
    for first, second in strict_links:
        if neighbourhood_sizes[neighbourhoods[first]] <= _MAX_DUPLICATES:
            yield first, second
        else:
            look_alikes[first].append(second)
    for members in label_members:
        if len(members) > 1:
            yield from _burst_links(members, look_alikes)
            for first, second in loose_near_duplicates([signatures[index] for index in members]):
                yield members[first], members[second]


def _burst_links(members: list[int], look_alikes: dict[int, list[int]]) -> Iterator[_Link]:
    """Yield the links between one label's look-alikes, unless they join much of the label."""
    positions = {member: position for position, member in enumerate(members)}
    links = [
        (positions[first], positions[second])
        for first in members
        for second in look_alikes.get(first, ())
        if second in positions
    ]
    if not links:
        return
    components = connected_components(len(members), links)
    sizes = Counter(components)
    for first, second in links:
        if sizes[components[first]] <= _MAX_BURST_SHARE * len(members):
            yield members[first], members[second]
