"""From a cluster of contents to a group of items, each with its relation to the one to keep."""

from collections.abc import Iterator
from typing import NamedTuple

from eulerdb.duplicates.clustering import Cluster
from eulerdb.duplicates.equivalents import Equivalents
from eulerdb.duplicates.matches import MatchEdge
from eulerdb.duplicates.placement import explain_placement
from eulerdb.duplicates.results import Group, Member, RetainedPair
from eulerdb.duplicates.scope import Scope, StoredImage
from eulerdb.relations import RELATIONS, Relation


class _Assessment(NamedTuple):
    relation: Relation
    score: float
    removable: bool
    reason: str


def build_group(
    scope: Scope, cluster: Cluster, equivalents: Equivalents, is_removable_only: bool
) -> Group | None:
    """Return None if fewer than two members remain, or if they do not span the collections."""
    images = _list_images(scope, cluster)
    if len(images) < 2:
        return None
    keeper = images[0]
    others = [(image, _assess_image(image, keeper, cluster, equivalents)) for image in images[1:]]
    others = [pair for pair in others if pair[1].removable or not is_removable_only]
    if not others or len({keeper.runner, *(image.runner for image, _ in others)}) < len(
        scope.runners
    ):
        return None
    others.sort(
        key=lambda pair: (
            not pair[0].is_current,
            RELATIONS.index(pair[1].relation),
            pair[0].placement,
        )
    )
    ranked = [
        (
            keeper,
            _Assessment("identical", 1.0, False, _explain_keeper(keeper, others, equivalents)),
        ),
        *others,
    ]
    first_keys: dict[bytes, str] = {}
    members = []
    for rank, (image, assessment) in sorted(
        enumerate(ranked, 0 if keeper.can_be_kept else 1),
        key=lambda entry: (entry[1][0].item.key, entry[1][0].runner.name),
    ):
        item = image.item
        members.append(
            Member(
                item.key, image.runner.name, item.width, item.height, item.size,
                first_keys.get(item.digest), image.state, item.digest.hex(), rank, item.path,
                *assessment,
            )
        )  # fmt: skip
        first_keys.setdefault(item.digest, item.key)
    return Group(members)


def iter_unremovable_pairs(scope: Scope, cluster: Cluster) -> Iterator[RetainedPair]:
    """Yield the images that a group of only removable members omits, each with the best one."""
    images = _list_images(scope, cluster)
    for image in images[1:]:
        keeper = images[0]
        is_same_file = image.inode is not None and image.inode == keeper.inode
        is_in_scope = len({keeper.runner, image.runner}) == len(scope.runners)
        if is_in_scope and not is_same_file and not keeper.can_replace(image):
            position, cause = ("first", keeper) if image.is_current else ("second", image)
            reason = f"They are the same picture, but the {position} {cause.describe_location()}."
            yield RetainedPair(keeper.item.key, image.item.key, reason)


def _list_images(scope: Scope, cluster: Cluster) -> list[StoredImage]:
    """The first is the one to keep."""
    digests = cluster.centre, *cluster.members
    return [image for digest in digests for image in scope.get_images(digest)]


def _assess_image(
    image: StoredImage, keeper: StoredImage, cluster: Cluster, equivalents: Equivalents
) -> _Assessment:
    digest, replacement = image.item.digest, equivalents.replacements.get(image.item.digest)
    if digest == cluster.centre:
        assessment = _Assessment("identical", 1.0, True, "It has the same bytes as the kept file.")
    elif replacement and replacement.keep == cluster.centre:
        assessment = _Assessment("equivalent", 1.0, True, replacement.reason)
    elif edge := cluster.members[digest]:
        assessment = _Assessment(edge.relation, edge.score, False, _explain_edge(edge, digest))
    else:
        pair = digest, cluster.centre
        pair = pair if pair in equivalents.retained else pair[::-1]
        reason = equivalents.retained.get(pair, "It is the better file.")
        assessment = _Assessment(equivalents.relations.get(pair, "equivalent"), 1.0, False, reason)
    if not image.is_current:
        return assessment._replace(removable=False, reason=f"Its file is {image.state}.")
    if assessment.removable and not keeper.can_replace(image):
        reason = f"The better one {keeper.describe_location()}."
        if image.inode == keeper.inode:
            reason = "It is the kept file itself."
        return assessment._replace(removable=False, reason=reason)
    return assessment


def _explain_edge(edge: MatchEdge, digest: bytes) -> str:
    if edge.relation == "variant":
        return "It is another capture of the same scene, or another instance of the same template."
    end, keeper_end = edge.get_ends(digest)
    if end.is_partial:
        return "It shows something beyond the kept picture."
    if keeper_end.is_partial:
        return "It is a crop of the kept picture."
    return "It is a copy of the kept picture that may have been edited."


def _explain_keeper(
    keeper: StoredImage, others: list[tuple[StoredImage, _Assessment]], equivalents: Equivalents
) -> str:
    if not keeper.can_be_kept:
        return f"It {keeper.describe_location()}."
    alternatives = [(image, assessment) for image, assessment in others if image.can_be_kept]
    if not alternatives:
        return "The other files are missing, changed, or in a trash, snapshot or cache directory."
    relations, sentences = {assessment.relation for _, assessment in alternatives}, []
    if "copy" in relations:
        sentences.append("It is the most complete and least edited of these pictures.")
    if any(each.relation == "equivalent" and each.removable for _, each in alternatives):
        sentences.append(equivalents.keep_reasons[keeper.item.digest])
    if "identical" in relations:  # these are sorted first
        sentences.append(explain_placement(keeper.placement, alternatives[0][0].placement))
    return " ".join(sentences) or "It represents this group, but replaces no other member."
