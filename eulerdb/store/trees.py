"""Writing the nodes and blocks of a feature's tree."""

import bisect
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
lazy import sqlalchemy as sa

from eulerdb.arrays import Array, Bytes, Floats, Ints
from eulerdb.index.moments import format_moments
from eulerdb.index.tree import STORED_FIELDS, generate_id
from eulerdb.store.binary import decode_ints, encode_int8, encode_int8_array
from eulerdb.store.catalog import FeatureIndex
from eulerdb.store.session import Session
from eulerdb.store.statements import compile_once
lazy from eulerdb.store.expressions import (
    bind_id,
    bind_json,
    match_any,
    match_feature,
    pack_ids,
    to_array,
    unnest_arrays,
)
lazy from eulerdb.store.schema import blocks, feature_values, features, nodes

_USABLE_PAGE_BYTES = 8168
_ROW_OVERHEAD_BYTES = 52


@compile_once
def _delete_feature_rows(table: sa.Table) -> sa.Executable:
    return sa.delete(table).where(match_feature(table))


def delete_tree(session: Session, index: FeatureIndex) -> None:
    for table in (nodes, blocks):
        session.execute(_delete_feature_rows(table), feature_id=index.id)


@compile_once
def _delete_nodes_and_blocks() -> sa.Executable:
    """The subquery makes each node one lookup by primary key, whatever the statistics say."""
    requested = unnest_arrays(section=sa.BigInteger, id=sa.BigInteger)
    node, ctid = nodes.alias("node"), sa.column("ctid", sa.Text)
    lookup = sa.select(ctid).where(
        match_feature(node), node.c.section == requested.c.section, node.c.id == requested.c.id
    )
    ctids = to_array(sa.select(lookup.scalar_subquery()).select_from(requested))
    old_blocks = sa.delete(blocks).where(match_feature(blocks), match_any(blocks.c.id, "block_ids"))
    return sa.delete(nodes).where(ctid == sa.any_(ctids)).add_cte(old_blocks.cte("deleted"))


def delete_nodes_and_blocks(
    session: Session, index: FeatureIndex, old_nodes: Array, block_ids: Ints
) -> None:
    session.fetch_row_unprepared(
        _delete_nodes_and_blocks(),
        feature_id=encode_int8(index.id),
        block_ids=encode_int8_array(block_ids),
        section=encode_int8_array(old_nodes["section"]),
        id=encode_int8_array(old_nodes["id"]),
    )


def insert_nodes(session: Session, index: FeatureIndex, new_nodes: Array, bounds: Floats) -> None:
    order = np.lexsort((new_nodes["id"], new_nodes["section"]))
    columns = {name: new_nodes[name][order] for name, _ in STORED_FIELDS}
    feature_ids = np.broadcast_to(np.int64(index.id), order.shape)
    session.copy_columns("nodes", {"feature_id": feature_ids, **columns, "shape": bounds[order]})


def insert_blocks(
    session: Session, index: FeatureIndex, first_id: int, data: Bytes, end_offsets: Ints
) -> None:
    offsets, view = [0, *end_offsets.tolist()], data.data
    rows = (
        (index.id, first_id + block, view[offsets[block] : offsets[block + 1]])
        for block in _iter_packing_order(np.diff(offsets) + _ROW_OVERHEAD_BYTES)
    )
    session.copy_rows("blocks", {"feature_id": "int8", "id": "int8", "data": "bytea"}, rows)


def _iter_packing_order(sizes: Ints) -> Iterator[int]:
    """Yield indices of `sizes` that fill heap pages: always the largest row that still fits."""
    indices = np.argsort(sizes).tolist()
    sorted_sizes, free_bytes = sizes[indices].tolist(), _USABLE_PAGE_BYTES
    while sorted_sizes:
        position = bisect.bisect_right(sorted_sizes, free_bytes) - 1
        if position < 0:  # nothing fits, so the largest row starts a new page
            free_bytes = _USABLE_PAGE_BYTES
        free_bytes -= sorted_sizes.pop(position)
        yield indices.pop(position)


@compile_once
def _update_tree_version() -> sa.Executable:
    facts = sa.func.jsonb_set(bind_json("statistics"), "{moments}", bind_json("moments"))
    statement = sa.update(features).where(features.c.id == bind_id("feature_id"))
    return statement.values(version=bind_id("version"), facts=facts)


def publish_tree_version(
    session: Session, index: FeatureIndex, statistics: dict[str, Any], moments: Array
) -> None:
    session.execute(
        _update_tree_version(),
        feature_id=index.id,
        version=generate_id(),
        statistics=json.dumps(statistics),
        moments=format_moments(moments),
    )


def vacuum_tables(session: Session, *, rebuilt: bool, deleted: bool) -> None:
    """Reclaim the dead rows of compactions before autovacuum would. Not inside a transaction."""
    tables = ["changes", "nodes", "blocks", "features", "content_checks"]
    tables += ["items", "feature_values", "contents"] if rebuilt and deleted else []
    names = ", ".join(f"eulerdb.{table}" for table in tables)
    # A parallel VACUUM allocates maintenance_work_mem in /dev/shm, which Docker limits to 64 MB.
    session.execute_sql(f"VACUUM (SKIP_LOCKED, TRUNCATE false, PARALLEL 0) {names}")
    if rebuilt:
        session.execute_sql(
            """ANALYZE (SKIP_LOCKED) eulerdb.items (id, collection_id, metadata, digest),
            eulerdb.feature_values (item_id, feature_id), eulerdb.contents (id, digest),
            eulerdb.nodes (feature_id, section), eulerdb.blocks (feature_id, id)"""
        )


@compile_once
def _select_inventory() -> sa.Executable:
    queries = (
        sa.select(sa.func.count()).where(match_feature(nodes)),
        sa.select(pack_ids(blocks.c.id)).where(match_feature(blocks)),
        sa.select(pack_ids(feature_values.c.item_id)).where(match_feature(feature_values)),
    )
    return sa.select(*(query.scalar_subquery() for query in queries))


def fetch_inventory(session: Session, index: FeatureIndex) -> tuple[int, Ints, Ints]:
    """Return the node count, the sorted block ids, and the sorted ids of items with a vector."""
    node_count, block_ids, item_ids = session.fetch_row_unprepared(
        _select_inventory(), feature_id=encode_int8(index.id)
    )
    return (
        int.from_bytes(node_count),
        np.sort(decode_ints(block_ids)),
        np.sort(decode_ints(item_ids)),
    )
