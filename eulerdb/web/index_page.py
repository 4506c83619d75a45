"""The Index page, which shows a feature's tree, and the bit planes of an image."""

import io
from contextlib import suppress
from functools import partial

import numpy as np
from fastapi import APIRouter, Response
from PIL import Image

from eulerdb import Node, NotFoundError, TreeView, compute_bit_planes
from eulerdb.reports import html
from eulerdb.web.parameters import PageNumber, StoredKey, build_url
from eulerdb.web.rendering import paginate, render_page
from eulerdb.web.state import State

_CLUSTERS_PER_PAGE = 12
_THUMBNAILS_PER_CLUSTER = 8
_MAX_NODES_PER_LEVEL = 8
_MAX_MAP_CELLS = 400

router = APIRouter(include_in_schema=False)


@router.get("/index")
def show_index(
    state: State, feature: str = "", node: int = 0, page: PageNumber = 1, read: bool = False
) -> Response:
    try:
        tree = state.collection.tree(feature or None)
    except NotFoundError:
        return render_page("index", state)
    feature = tree.feature.name
    is_scanned = np.isin(tree.clusters, state.last_search.clusters_by_feature.get(feature, []))
    subtree_clusters = tree.list_clusters_below(node)
    if read:
        subtree_clusters = subtree_clusters[np.isin(subtree_clusters, tree.clusters[is_scanned])]
    page_clusters, pagination = paginate(subtree_clusters, page, _CLUSTERS_PER_PAGE)
    members = tree.members(map(int, page_clusters), _THUMBNAILS_PER_CLUSTER)
    path = [tree.node(node)]
    while path[0].parent is not None:
        path.insert(0, tree.node(path[0].parent))
    cells = np.array_split(np.arange(len(is_scanned)), max(1, min(len(is_scanned), _MAX_MAP_CELLS)))
    return render_page(
        "index",
        state,
        features=state.collection.features,
        tree=tree,
        path=path,
        expanded=_expand_levels(tree, path[-1]),
        fill_counts=np.histogram(tree.fill, 10, (0, 1))[0].tolist(),
        cells=[bool(is_scanned[cell].any()) for cell in cells if len(cell)],
        scanned_clusters=set(tree.clusters[is_scanned].tolist()),
        clusters=[(tree.node(cluster), keys) for cluster, keys in members.items()],
        previews=state.collection.previews(key for keys in members.values() for key in keys),
        page_url=partial(build_url, "index", feature=feature, node=node, read=read or None),
        read=read,
        **pagination,
    )


def _expand_levels(tree: TreeView, root: Node) -> dict[int, list[Node]]:
    """Return each node's children, down to the last level that is small enough to display."""
    expanded, level = dict[int, list[Node]](), [root]
    while level and (not expanded or sum(node.children for node in level) <= _MAX_NODES_PER_LEVEL):
        expanded |= {node.id: tree.children(node.id) for node in level}
        level = [child for node in level for child in expanded[node.id]]
    return expanded


@router.get("/planes")
def show_planes(state: State, key: StoredKey) -> Response:
    data = thumbnail = state.collection.thumbnail(key)
    with suppress(NotFoundError):
        data = state.collection.image(key, from_file=False)
    planes = []
    for plane, euler_number in compute_bit_planes(data):
        Image.fromarray(plane).save(png := io.BytesIO(), "PNG")
        planes.append((html.to_data_url(png.getvalue(), "png"), euler_number))
    return render_page(
        "planes",
        state,
        key=key,
        thumbnail=thumbnail,
        planes=planes,
        has_original=data is not thumbnail,
    )
