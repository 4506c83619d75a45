"""The leaf block: encoded rows, packed to fit one page. docs/tables.md gives the layout."""

from typing import NamedTuple

import numpy as np

from eulerdb.arrays import Array, Bytes, Floats, Ints
from eulerdb.errors import DamageError
from eulerdb.index import codecs
from eulerdb.index.codecs import CODECS, select_codec
from eulerdb.index.rows import MAX_INLINE_KEY_BYTES, Rows
from eulerdb.index.space import VectorSpace
from eulerdb.jit import kernel

MAX_BLOCK_BYTES = 8112  # what an 8 KB page leaves for the column `data`
HEADER_BYTES = 24
# Indices of the header's 32-bit words, after the checksum. The last is zero in the database:
# a cache sets it to the offset of the block's full-precision vectors, in units of eight bytes.
_LENGTH_WORD, _ROW_COUNT_WORD, _CODEC_WORD, FULL_PRECISION_WORD = range(2, 6)
_ID_AND_KEY_LENGTH_BYTES = 9


class EncodedBlocks(NamedTuple):
    """Concatenated blocks. Block i is `data[ends[i - 1] : ends[i]]`."""

    data: Bytes
    ends: Ints
    blocks_per_leaf: Ints


class DecodedBlocks(NamedTuple):
    """Unless `is_lossless`, `rows.values` has no columns."""

    rows: Rows
    rows_per_block: Ints
    is_lossless: bool


def get_row_bytes(codec_id: int, dim: int) -> int:
    """Return the size of a row without its inline key."""
    code_bytes = codecs.get_code_bytes(codec_id, dim) + codecs.get_parameter_bytes(codec_id)
    return _ID_AND_KEY_LENGTH_BYTES + code_bytes


def count_rows_per_block(space: VectorSpace, rows: Rows) -> int:
    row_bytes = get_row_bytes(select_codec(space, rows.values).id, space.dim)
    return max(1, (MAX_BLOCK_BYTES - HEADER_BYTES) // (row_bytes + rows.inline_keys.itemsize))


def encode_pending_rows(space: VectorSpace, rows: Rows) -> Bytes:
    """Return lossless blocks, for scanning rows that belong to no leaf yet."""
    sizes, no_centroids = np.array([len(rows.ids)]), np.empty((1, 0), np.float32)
    data = encode_blocks(
        space, rows, np.arange(sizes[0]), sizes, no_centroids, 0, lossless=True
    ).data
    data.flags.writeable = False  # like fetched blocks, so that kernels compile for one type
    return data


def encode_blocks(
    space: VectorSpace,
    rows: Rows,
    row_order: Ints,
    leaf_sizes: Ints,
    centroids: Floats,
    first_block_id: int,
    *,
    lossless: bool = False,
) -> EncodedBlocks:
    """Leaf i holds the next `leaf_sizes[i]` rows of `row_order`. Block ids are consecutive."""
    codec = select_codec(space, rows.values, lossless=lossless)
    row_bytes = get_row_bytes(codec.id, space.dim)
    max_bytes = max(MAX_BLOCK_BYTES, HEADER_BYTES + row_bytes + MAX_INLINE_KEY_BYTES)
    ids, values, inline_keys = rows.take(row_order)
    key_lengths = np.strings.str_len(inline_keys).astype(np.uint8)
    blocks_per_leaf, row_counts, ends = _plan_blocks(key_lengths, leaf_sizes, row_bytes, max_bytes)
    codes, parameters = codec.encode_vectors(values, leaf_sizes, centroids, space.metric)
    data = np.zeros(ends[-1] if len(ends) else 0, np.uint8)
    key_bytes = inline_keys.view(np.uint8).reshape(len(ids), inline_keys.itemsize)
    columns = tuple(column.reshape(-1).view(np.uint8) for column in (ids, parameters, codes))
    _write_blocks(
        (*columns, key_lengths), key_bytes, row_counts, ends, codec.id, first_block_id, data
    )
    return EncodedBlocks(data, ends, blocks_per_leaf)


def verify_blocks(space: VectorSpace, data: Bytes, lengths: Ints, block_ids: Ints) -> Ints:
    """Return each block's offset, or raise `DamageError`. Kernels check no bounds after this."""
    offsets = np.empty(len(block_ids), np.int64)
    valid_count = _count_valid_blocks(data, lengths, block_ids, space.dim, space.is_binary, offsets)
    if valid_count < len(block_ids):
        raise DamageError(
            f"block {block_ids[valid_count]} of feature {space.feature.name!r} is corrupt: "
            "`eulerdb reindex` rebuilds the index from the stored vectors"
        )
    return offsets


def decode_blocks(space: VectorSpace, data: Bytes, offsets: Ints) -> DecodedBlocks:
    row_counts, codec_ids = (
        data.view(np.uint32)[offsets // 4 + word].astype(np.int64)
        for word in (_ROW_COUNT_WORD, _CODEC_WORD)
    )
    used_codecs = [CODECS[codec_id] for codec_id in set(codec_ids.tolist())]
    is_lossless = all(codec.is_lossless for codec in used_codecs)
    dtype = np.result_type(np.uint8, *(codec.dtype for codec in used_codecs))
    ids = np.empty(row_counts.sum(), np.int64)
    values = np.empty((len(ids), space.value_width if is_lossless else 0), dtype)
    key_bytes = np.zeros((len(ids), MAX_INLINE_KEY_BYTES), np.uint8)
    key_width = max(1, _read_blocks(data, offsets, space.dim, ids, values, key_bytes))
    inline_keys = np.ascontiguousarray(key_bytes[:, :key_width]).view(f"S{key_width}")[:, 0]
    return DecodedBlocks(Rows(ids, values, inline_keys), row_counts, is_lossless)


def find_misencoded_row(
    space: VectorSpace, data: Bytes, offsets: Ints, values: Array, centroids: Floats, leaves: Ints
) -> int | None:
    """Return the first row whose code does not represent its row of `values`, if there is one."""
    first_row = 0
    for offset in offsets:
        row_count, codec_id, parameters, codes, key_lengths, _ = read_layout(
            data, offset, space.dim
        )
        is_valid = CODECS[codec_id].verify_codes(
            data[codes:key_lengths].reshape(row_count, -1),
            data[parameters:codes],
            values[first_row : first_row + row_count],
            centroids[leaves[first_row]],
            space.metric,
        )
        if not is_valid.all():
            return first_row + int(np.argmin(is_valid))
        first_row += row_count
    return None


@kernel
def _read_word(data: Bytes, offset: int) -> int:
    word = np.int64(0)
    for byte in range(4):
        word |= np.int64(data[offset + byte]) << 8 * byte
    return int(word)


@kernel
def read_full_precision_offset(data: Bytes, offset: int) -> int:
    """Return where a cache keeps the full-precision vectors of this lossy block, or 0."""
    return 8 * _read_word(data, offset + 4 * FULL_PRECISION_WORD)


@kernel
def find_lossy_blocks(data: Bytes, leaf_offsets: Ints, block_counts: Ints, dim: int) -> Ints:
    """Return the offsets of the leaves' lossy blocks that have no cached exact vectors."""
    offsets, count = np.empty(block_counts.sum(), np.int64), 0
    for leaf in range(len(leaf_offsets)):
        offset = leaf_offsets[leaf]
        for _ in range(block_counts[leaf]):
            _, codec_id, _, _, _, end = read_layout(data, offset, dim)
            offsets[count] = offset
            count += codecs.is_lossy(codec_id) and not read_full_precision_offset(data, offset)
            offset = end
    return offsets[:count]


@kernel
def read_item_id(data: Bytes, offset: int, row: int) -> int:
    id_offset = offset + HEADER_BYTES + 8 * row
    return _read_word(data, id_offset) | _read_word(data, id_offset + 4) << 32


@kernel
def read_layout(data: Bytes, offset: int, dim: int) -> tuple[int, int, int, int, int, int]:
    """Return the row count and codec id; the offsets of parameters, codes, key lengths, end."""
    row_count = _read_word(data, offset + 4 * _ROW_COUNT_WORD)
    codec_id = _read_word(data, offset + 4 * _CODEC_WORD)
    parameters = offset + HEADER_BYTES + 8 * row_count
    codes = parameters + row_count * codecs.get_parameter_bytes(codec_id)
    key_lengths = codes + row_count * codecs.get_code_bytes(codec_id, dim)
    end = offset + _read_word(data, offset + 4 * _LENGTH_WORD)
    return row_count, codec_id, parameters, codes, key_lengths, end


@kernel
def _plan_blocks(
    key_lengths: Bytes, leaf_sizes: Ints, row_bytes: int, max_bytes: int
) -> tuple[Ints, Ints, Ints]:
    """Return each leaf's block count, and each block's row count and end offset."""
    blocks_per_leaf = np.zeros(len(leaf_sizes), np.int64)
    row_counts, ends = np.empty(len(key_lengths), np.int64), np.empty(len(key_lengths), np.int64)
    row = block = end = 0
    for leaf in range(len(leaf_sizes)):
        end_row = row + leaf_sizes[leaf]
        while row < end_row:
            first_row, used_bytes = row, HEADER_BYTES
            while row < end_row and used_bytes + row_bytes + key_lengths[row] <= max_bytes:
                used_bytes += row_bytes + key_lengths[row]
                row += 1
            end += (used_bytes + 7) // 8 * 8
            row_counts[block], ends[block] = row - first_row, end
            blocks_per_leaf[leaf] += 1
            block += 1
    return blocks_per_leaf, row_counts[:block], ends[:block]


@kernel
def _compute_checksum(block: Bytes, block_id: int) -> np.uint64:
    """Each word is mixed bijectively with its index, so a change to any one word is detected."""
    words, total = block.view(np.uint64), np.uint64(block_id)
    for index in range(1, len(words)):
        salted = words[index] + np.uint64(index) * np.uint64(0x632BE59BD9B4E019)
        mixed = salted * np.uint64(0x9E3779B97F4A7C15)
        total += mixed ^ (mixed >> np.uint64(29))
    return total


@kernel
def _copy_bytes(data: Bytes, offset: int, source: Bytes) -> int:
    target = data[offset:]
    for byte in range(len(source)):
        target[byte] = source[byte]
    return offset + len(source)


@kernel
def _write_blocks(
    columns: tuple[Bytes, ...],
    key_bytes: Bytes,
    row_counts: Ints,
    ends: Ints,
    codec_id: int,
    first_block_id: int,
    data: Bytes,
) -> None:
    """`columns` are the bytes of the ids, the parameters, the codes and the key lengths."""
    key_lengths = columns[3]
    first_row = start = 0
    for index in range(len(row_counts)):
        end_row, block = first_row + row_counts[index], data[start : ends[index]]
        header = block[:HEADER_BYTES].view(np.uint32)
        header[_LENGTH_WORD], header[_ROW_COUNT_WORD] = len(block), row_counts[index]
        header[_CODEC_WORD] = codec_id
        offset = HEADER_BYTES
        for column in columns:
            width = len(column) // len(key_lengths)
            offset = _copy_bytes(block, offset, column[first_row * width : end_row * width])
        for row in range(first_row, end_row):
            for byte in range(key_lengths[row]):
                block[offset + byte] = key_bytes[row, byte]
            offset += key_lengths[row]
        block.view(np.uint64)[0] = _compute_checksum(block, first_block_id + index)
        first_row, start = end_row, ends[index]


@kernel
def _count_valid_blocks(
    data: Bytes, lengths: Ints, block_ids: Ints, dim: int, is_binary: bool, offsets: Ints
) -> int:
    """Return the number of valid blocks before the first invalid one, and fill `offsets`."""
    offset = 0
    for index in range(len(block_ids)):
        if offset + HEADER_BYTES > len(data):
            return index
        row_count, codec_id, _, _, key_lengths, end = read_layout(data, offset, dim)
        keys_end = key_lengths + row_count
        if not (codecs.is_valid_codec(codec_id, is_binary) and keys_end <= end <= len(data)):
            return index
        block = data[offset:end]
        if end % 8 or not len(block) == lengths[index] <= MAX_BLOCK_BYTES:
            return index
        if block.view(np.uint64)[0] != _compute_checksum(block, block_ids[index]):
            return index
        for length in data[key_lengths : key_lengths + row_count]:
            keys_end += length if length <= MAX_INLINE_KEY_BYTES else MAX_BLOCK_BYTES
        if keys_end > end or read_full_precision_offset(data, offset):
            return index
        offsets[index], offset = offset, end
    return len(block_ids)


@kernel
def _read_blocks(
    data: Bytes, offsets: Ints, dim: int, ids: Ints, values: Array, key_bytes: Bytes
) -> int:
    """Fill `ids`, `values` and `key_bytes`. Return the length of the longest inline key."""
    row = max_key_length = 0
    for offset in offsets:
        row_count, codec_id, parameters, codes, key_lengths, _ = read_layout(data, offset, dim)
        item_ids = data[offset + HEADER_BYTES : parameters].view(np.int64)
        codecs.decode_lossless(data[codes:key_lengths], codec_id, values[row : row + row_count])
        key_offset = key_lengths + row_count
        for member in range(row_count):
            ids[row], length = item_ids[member], data[key_lengths + member]
            for byte in range(length):
                key_bytes[row, byte] = data[key_offset + byte]
            key_offset += length
            row, max_key_length = row + 1, max(max_key_length, length)
    return max_key_length
