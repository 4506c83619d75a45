"""Building a whole tree. Rows that exceed the memory limit are partitioned in a temporary file."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from eulerdb.arrays import NO_IDS, Ints, split_by_weight
from eulerdb.engine.reader import IndexReader, split_item_ids
from eulerdb.errors import Error
from eulerdb.index import blocks, routing, subtrees
from eulerdb.index.calibration import RecallCalibrator
from eulerdb.index.rows import Rows
from eulerdb.index.space import VectorSpace
from eulerdb.index.subtrees import Subtree
from eulerdb.index.tree import Tree, generate_id
from eulerdb.store import trees
from eulerdb.store.catalog import FeatureIndex
from eulerdb.store.session import Session

PARTITION_BYTES = 128 * 2**20
_ROW_OVERHEAD_BYTES = 48  # of the arrays that sort a row, besides its values
_MAX_TRAINING_ITEMS = 2**17
_ELEMENTS_PER_COPY = 2**24

Partition = tuple[Rows, Ints]  # with each row's coarse cell


def count_partitions(space: VectorSpace, item_count: int) -> int:
    item_bytes = space.max_item_bytes + space.traits.max_rows_per_item * _ROW_OVERHEAD_BYTES
    return math.ceil(item_count * item_bytes / PARTITION_BYTES)


def count_partition_rows(space: VectorSpace) -> int:
    row_bytes = space.max_item_bytes // space.traits.max_rows_per_item + _ROW_OVERHEAD_BYTES
    return PARTITION_BYTES // row_bytes


def build_tree(
    reader: IndexReader, index: FeatureIndex, item_ids: Ints, known_rows: Rows | None
) -> None:
    """Replace the tree by one over the sorted `item_ids`. `known_rows` are already in memory."""
    space, tree_type = index.space, index.tree_type
    if count_partitions(space, len(item_ids) - (len(known_rows.ids) if known_rows else 0)) <= 1:
        rows = reader.fetch_rows(index, item_ids, known_rows)
        root, cells = Tree.create_empty(tree_type, rows), np.zeros(len(rows.ids), np.int64)
        root.nodes["size"] = len(cells)
        calibrator = RecallCalibrator(tree_type, item_ids, rows, root.bounds[0])
        _write_tree(reader.session, index, root, [(rows, cells)], calibrator)
        return
    partition_count = count_partitions(space, len(item_ids))
    sample_size = min(len(item_ids) // partition_count, _MAX_TRAINING_ITEMS)
    sample_ids = np.sort(np.random.default_rng(0).permutation(item_ids)[:sample_size])
    sample = reader.fetch_rows(index, sample_ids)
    estimated_size = len(sample.ids) * len(item_ids) // sample_size
    quantizer = subtrees.train_coarse_quantizer(tree_type, sample, estimated_size)
    calibrator = RecallCalibrator(tree_type, item_ids, sample, quantizer.bounds[0])
    del sample
    batches = (reader.fetch_rows(index, ids) for ids in split_item_ids(index, item_ids))
    try:
        with tempfile.TemporaryFile() as file:
            partitions = _partition_rows(quantizer, batches, partition_count, file)
            _write_tree(reader.session, index, quantizer, partitions, calibrator)
    except OSError as error:
        raise Error(f"cannot write a temporary file in {tempfile.gettempdir()}: {error}") from error


def _partition_rows(
    quantizer: Tree, batches: Iterable[Rows], partition_count: int, file: IO[bytes]
) -> Iterator[Partition]:
    """Assign all rows to coarse cells, which sets the quantizer's sizes and bounds."""
    space, nodes, bounds = quantizer.type.space, quantizer.nodes, quantizer.bounds
    cumulative_sizes = np.cumsum(nodes["size"][quantizer.coarse_cells])
    cell_partitions = np.zeros(len(nodes), np.int64)
    cell_partitions[quantizer.coarse_cells] = (
        (cumulative_sizes - 1) * partition_count // cumulative_sizes[-1]
    )
    nodes["size"] = 0
    file_offsets: list[list[int]] = [[] for _ in range(partition_count)]
    for rows in batches:
        chunks = map(space.to_points, space.split_rows(rows.values))
        cells = np.concatenate(
            [NO_IDS, *(routing.assign_leaves(nodes, bounds, points)[0] for points in chunks)]
        )
        nodes["size"] += subtrees.count_descendant_rows(nodes, cells)
        subtrees.expand_ancestor_bounds(space, nodes, bounds, rows.values, cells)
        row_partitions = cell_partitions[cells]
        ends = np.cumsum(np.bincount(row_partitions, minlength=partition_count))
        row_order = row_partitions.astype(np.uint16).argsort(kind="stable")
        for offsets, members in zip(file_offsets, np.split(row_order, ends)):
            if len(members):
                offsets.append(file.tell())
                for column in (*rows.take(members), cells[members]):
                    np.save(file, column)
    nodes["built"] = nodes["size"]
    return (_read_partition(file, offsets) for offsets in file_offsets if offsets)


def _read_partition(file: IO[bytes], offsets: list[int]) -> Partition:
    batches = []
    for offset in offsets:
        file.seek(offset)
        batches.append([np.load(file) for _ in range(4)])
    ids, values, inline_keys, cells = map(np.concatenate, zip(*batches))
    return Rows(ids, values, inline_keys), cells


def _write_tree(
    session: Session,
    index: FeatureIndex,
    quantizer: Tree,
    partitions: Iterable[Partition],
    calibrator: RecallCalibrator,
) -> None:
    tree_type, no_rows, next_id = (
        index.tree_type,
        index.space.create_empty_rows(),
        len(quantizer.nodes),
    )
    moments, is_unwritten = tree_type.compute_moments(no_rows), np.ones(len(quantizer.nodes), bool)
    trees.delete_tree(session, index)
    for rows, cells in partitions:
        roots = np.flatnonzero(np.bincount(cells)) if len(cells) else np.array([0])
        subtree = Subtree.concatenate(
            subtrees.build_subtrees(
                tree_type, rows, cells.argsort(kind="stable"),
                tree_type.create_splitter(rows, int(quantizer.nodes[0]["size"])),
                quantizer.nodes[roots], quantizer.bounds[roots], next_id,
            )
        )  # fmt: skip
        write_leaves(session, index, rows, subtree)
        trees.insert_nodes(session, index, subtree.nodes, subtree.bounds)
        calibrator.add_subtree(rows, subtree)
        next_id += len(subtree.nodes) - len(roots)
        moments, is_unwritten[roots] = moments + tree_type.compute_moments(rows), False
    if is_unwritten.any():
        top_levels = Subtree(quantizer.nodes[is_unwritten], quantizer.bounds[is_unwritten], NO_IDS)
        trees.insert_nodes(session, index, top_levels.nodes, top_levels.bounds)
        calibrator.add_subtree(no_rows, top_levels)
    statistics = {"next_node": next_id, "calibration": calibrator.compute_calibration()}
    trees.publish_tree_version(session, index, statistics, moments)


def write_leaves(session: Session, index: FeatureIndex, rows: Rows, subtree: Subtree) -> None:
    """Insert new blocks for the leaves of `subtree`, and record their ids in its nodes."""
    nodes, bounds, row_order = subtree
    all_leaves = np.flatnonzero(nodes["children"] == 0)
    if not len(all_leaves):
        return
    sizes = nodes["size"][all_leaves]
    edges = np.concatenate([[0], np.cumsum(sizes)])
    for batch in split_by_weight(sizes, _ELEMENTS_PER_COPY // index.space.dim):
        leaves, first_id = all_leaves[batch], generate_id()
        members = row_order[edges[:-1][batch][0] : edges[1:][batch][-1]]
        centroids = bounds[leaves].view(np.float32)  # only lossy codecs read them
        data, ends, block_counts = blocks.encode_blocks(
            index.space, rows, members, sizes[batch], centroids, first_id
        )
        first_ids = first_id + np.cumsum(block_counts) - block_counts
        nodes["blocks"][leaves], nodes["block"][leaves] = (
            block_counts,
            np.where(block_counts, first_ids, 0),
        )
        trees.insert_blocks(session, index, first_id, data, ends)
