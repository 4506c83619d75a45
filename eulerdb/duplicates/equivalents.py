"""Which contents are removable in favour of which, verified on their originals."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from eulerdb.duplicates.candidates import iter_candidate_sets
from eulerdb.duplicates.partition import MAX_CACHE_BYTES, partition_equivalents, reserve_memory
from eulerdb.duplicates.scope import Scope
from eulerdb.relations import Relation


class Replacement(NamedTuple):
    keep: bytes
    reason: str


@dataclass
class Equivalents:
    """All keys are digests. A content that is kept for others is never replaced itself."""

    replacements: dict[bytes, Replacement] = field(default_factory=dict)
    keep_reasons: dict[bytes, str] = field(default_factory=dict)
    retained: dict[tuple[bytes, bytes], str] = field(default_factory=dict)  # both stay
    relations: dict[tuple[bytes, bytes], Relation] = field(default_factory=dict)  # of those
    unverified: dict[tuple[bytes, bytes], str] = field(default_factory=dict)

    def update_from(self, other: Equivalents) -> None:
        for name, values in vars(other).items():
            getattr(self, name).update(values)


def find_equivalents(
    scope: Scope, executor: Executor, report_progress: Callable[[int], object]
) -> Equivalents:
    equivalents = Equivalents()
    candidate_sets = list(iter_candidate_sets(scope, executor, report_progress))
    for result in executor.map(partial(_verify_candidates, scope), candidate_sets):
        equivalents.update_from(result)
        report_progress(0)
    return equivalents


def _verify_candidates(scope: Scope, digests: list[bytes]) -> Equivalents:
    scope.load_images(digests)
    best = {digest: images[0] for digest in digests if (images := scope.get_images(digest))}
    if not scope.is_spanned_by(digests):
        return Equivalents()
    current = [digest for digest, image in best.items() if image.is_current]
    items = [best[digest].item for digest in current]
    with reserve_memory([item.width * item.height for item in items]):
        equivalents, unreadable = _partition_contents(scope, current)
    problems = dict.fromkeys(unreadable, "cannot be read") | {
        digest: image.describe_location() for digest, image in best.items() if not image.is_current
    }
    staying = [digest for digest in best if digest not in equivalents.replacements]
    partner = min(staying, key=problems.__contains__, default=b"")
    for digest, problem in problems.items():
        if digest != partner:
            reason = f"They may be the same picture, but the second {problem}."
            equivalents.unverified[partner, digest] = reason
    return equivalents


def _partition_contents(scope: Scope, digests: list[bytes]) -> tuple[Equivalents, list[bytes]]:
    """Return the equivalents among `digests`, and the digests whose originals cannot be read."""
    digest_set = set(digests)
    result = partition_equivalents(
        pairwise(digests),
        scope.read_original,
        lambda digest: scope.get_images(digest)[0].placement,
        [pair for pair in scope.cannot_link if digest_set.issuperset(pair)],
        MAX_CACHE_BYTES // scope.thread_count,
    )
    equivalents = Equivalents(
        retained={(pair.first, pair.second): pair.reason for pair in result.retained_pairs},
        relations={(pair.first, pair.second): pair.relation for pair in result.retained_pairs},
    )
    for group in result.groups:
        keeper, remaining = scope.get_images(group.keep)[0], []
        for member in group.members:
            if keeper.can_replace(image := scope.get_images(member.digest)[0]):
                equivalents.replacements[member.digest] = Replacement(group.keep, member.reason)
                equivalents.keep_reasons[group.keep] = group.reason
            else:
                reason = f"The better one {keeper.describe_location()}."
                equivalents.retained[group.keep, member.digest] = reason
                if image.can_be_kept:  # or else each level of the recursion would drop only one
                    remaining.append(member.digest)
        if len(remaining) > 1:
            equivalents.update_from(_partition_contents(scope, remaining)[0])
    return equivalents, result.unreadable
