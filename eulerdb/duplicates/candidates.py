"""Sets of contents that may be equivalent, found from their thumbnails without reading originals.

Each content has a signature: its mean luma on a coarse grid, and its aspect ratio. A radius join
of the signatures gives components, which a comparison of larger previews then splits.
"""

import io
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from functools import partial
from itertools import batched

import numpy as np
from PIL import Image
lazy from scipy.spatial import KDTree

from eulerdb.arrays import Array
from eulerdb.duplicates.clustering import DisjointSet
from eulerdb.duplicates.scope import Scope
from eulerdb.engine.transactions import TransactionRunner
from eulerdb.errors import DamageError
from eulerdb.matching.equivalence import have_same_aspect, make_preview, match_previews
from eulerdb.store.contents import Content

_PAGE_SIZE = 256
_GRID_SIDE = 4
_PREVIEW_BORDER = 2  # as in `match_previews`
_MAX_LUMA_DIFFERENCE = 4.0  # of a grid cell, in grey levels
_MAX_LOG_ASPECT_DIFFERENCE = 0.08  # a pixel's rounding in an image 12 pixels high


def iter_candidate_sets(
    scope: Scope, executor: Executor, report_progress: Callable[[int], object]
) -> Iterator[list[bytes]]:
    """Yield sorted sets of at least two digests. No pair from two different sets is equivalent."""
    sources: dict[bytes, TransactionRunner] = {}
    signatures = []
    for runner in scope.runners:
        for pages in batched(
            scope.iter_digest_counts(runner, _PAGE_SIZE), scope.thread_count, strict=False
        ):
            new_digests = [[digest for digest in page if digest not in sources] for page in pages]
            for page in executor.map(partial(_compute_signatures, scope, runner), new_digests):
                sources |= dict.fromkeys(page, runner)
                signatures.append(
                    np.array(list(page.values()), np.float32).reshape(-1, _GRID_SIDE**2 + 1)
                )
            report_progress(sum(count for page in pages for count in page.values()))
    digests = list(sources)
    for indices in _join_signatures(np.concatenate(signatures)) if digests else ():
        contents: dict[bytes, Content] = {}
        for runner in scope.runners:
            members = [digests[index] for index in indices if sources[digests[index]] is runner]
            for page_digests in batched(members, _PAGE_SIZE, strict=False):
                contents |= scope.fetch_contents(runner, list(page_digests))
        yield from _split_by_previews(contents.values())


def _decode_preview(content: Content) -> Array:
    try:
        with Image.open(io.BytesIO(content.thumbnail), formats=["JPEG"]) as thumbnail:
            thumbnail.draft("L", thumbnail.size)
            return make_preview(thumbnail)
    except OSError as error:
        raise DamageError(f"the thumbnail of content {content.digest.hex()} is corrupt") from error


def _compute_signatures(
    scope: Scope, runner: TransactionRunner, digests: list[bytes]
) -> dict[bytes, Array]:
    """Return signatures in units of the largest difference between equivalent images."""
    signatures = {}
    for digest, content in sorted(scope.fetch_contents(runner, digests).items()):
        inner = _decode_preview(content)[
            _PREVIEW_BORDER:-_PREVIEW_BORDER, _PREVIEW_BORDER:-_PREVIEW_BORDER
        ]
        cell_means = inner.reshape(_GRID_SIDE, len(inner) // _GRID_SIDE, _GRID_SIDE, -1).mean(
            axis=(1, 3)
        )
        aspect = math.log(content.width / content.height) / _MAX_LOG_ASPECT_DIFFERENCE
        signatures[digest] = np.append(cell_means / _MAX_LUMA_DIFFERENCE, aspect)
    return signatures


def _join_signatures(signatures: Array) -> list[list[int]]:
    """Return sets of row indices, such that rows within 1 on every axis share a set.

    A row within 1 of an earlier leader needs no query, since the leader's query of radius 2 has
    covered its neighbours. So thousands of near-copies cost one query, not one each.
    """
    tree, components = KDTree(signatures), DisjointSet[int]()
    distances, _ = tree.query(signatures, [2], p=np.inf, distance_upper_bound=1)
    has_neighbour = np.isfinite(distances[:, 0])
    needs_query = has_neighbour.copy()
    for leader in np.flatnonzero(has_neighbour).tolist():
        if needs_query[leader]:
            nearby = np.array(tree.query_ball_point(signatures[leader], 2, p=np.inf))
            needs_query[
                nearby[np.abs(signatures[nearby] - signatures[leader]).max(axis=1) <= 1]
            ] = False
            for index in nearby[has_neighbour[nearby]].tolist():
                components.merge_sets(leader, index)
    return components.list_sets()


def _split_by_previews(contents: Iterable[Content]) -> Iterator[list[bytes]]:
    """Yield the connected components of the contents whose aspect ratios and previews match."""
    ordered = sorted(contents)
    previews = np.array([_decode_preview(content) for content in ordered])
    sizes = [(content.width, content.height) for content in ordered]
    unvisited = np.arange(len(ordered))
    while len(unvisited):
        component, unvisited = [int(unvisited[0])], unvisited[1:]
        for index in component:  # the list grows during the loop
            nearby = unvisited[match_previews(previews[index], previews[unvisited])].tolist()
            neighbours = [other for other in nearby if have_same_aspect(sizes[index], sizes[other])]
            component += neighbours
            unvisited = np.setdiff1d(unvisited, np.array(neighbours, np.int64), assume_unique=True)
        if len(component) > 1:
            yield sorted(ordered[index].digest for index in component)
