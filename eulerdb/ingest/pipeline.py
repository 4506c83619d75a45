"""Ingest as one pipeline of generators, each with bounded work in flight.

    Sources -> ImageInput -> Candidate -> LoadedImage -> ExtractedImage -> rows

A file that may take part in a move is deferred after it is hashed. When the sources end, all moves
are committed at once (see moves.py), and the deferred files pass through the stages again.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import NamedTuple

from eulerdb.engine.compaction import CompactionPolicy
from eulerdb.engine.transactions import TransactionRunner
from eulerdb.engine.writer import Writer
from eulerdb.errors import ImageError, InputError, NotFoundError
from eulerdb.features.learned import require_embedders
from eulerdb.features.spec import Feature
from eulerdb.ingest import moves, writes
from eulerdb.ingest.concurrency import BackgroundCompactor, PendingTask, iter_batches, iter_results
from eulerdb.ingest.extraction import (
    ExtractedImage,
    Extraction,
    add_learned_features,
    count_usable_cores,
    extract_image,
    is_outdated,
    read_stored_extractions,
)
from eulerdb.ingest.files import Walker
from eulerdb.ingest.missing import DevicePairs
from eulerdb.ingest.prune import prune_rows
from eulerdb.ingest.report import Failure, Report, SkippedFile
from eulerdb.ingest.sources import (
    ImageInput,
    LoadedImage,
    Payload,
    Source,
    Sources,
    create_input,
    load_image,
    normalize_fields,
)
from eulerdb.media.decode import DECODER_VERSION
from eulerdb.media.detect import has_image_extension, is_image_candidate
from eulerdb.media.sources import ImageSource
from eulerdb.store import origins, text, user_queries
from eulerdb.store.origins import KeyState
from eulerdb.validation import validate_integer

_BATCH_FILES = 256
_BATCH_BYTES = 32 * 2**20
_LOOKUP_FILES = 1000
_SMALL_BATCH_FILES = 32
_MAX_READER_THREADS = 16
_MAX_DEFERRED_BYTES = 8 * 2**20  # deferred files beyond this are read again, unless they moved


class Candidate(NamedTuple):
    """An input that must be read, and what its key holds."""

    source: ImageInput
    stored: KeyState | None


class ChangedImage(NamedTuple):
    """An image that must be written, and what its key holds."""

    image: LoadedImage
    stored: KeyState | None


def add_image(
    runner: TransactionRunner,
    image: ImageSource,
    key: text.Key | None,
    metadata: text.Metadata | None,
    store_original: bool,
) -> str:
    """Store one image in the calling thread, and return its key."""
    features = _get_features(runner)
    names = [feature.name for feature in features]
    source = create_input(image, key, normalize_fields(metadata), replaces_fields=True)
    try:
        loaded = load_image(source)
        extraction = extract_image(loaded.data, loaded.digest, names)
    except ImageError as error:
        raise ImageError(f"{source.file.path}: {error}" if source.file else str(error)) from error
    (extraction,) = add_learned_features(runner.embedders, names, [extraction])
    images = [ExtractedImage(loaded, extraction)]
    writes.put_images(runner, images, features, store_original, CompactionPolicy.DEFAULT)
    return source.key


def ingest_images(
    runner: TransactionRunner,
    paths: Source | None,
    *,
    sql: str | None,
    metadata: text.Metadata | None,
    store_originals: bool,
    exclude: str | Iterable[str],
    prune: bool | Callable[[list[str]], bool],
    workers: int | None,
    executor: Executor | None,
    progress: Callable[[Report], object],
) -> Report:
    """Store the images of `paths` or `sql`, then prune and compact. See `Collection.ingest`."""
    if (paths is None) == (sql is None) or ((prune or exclude) and sql is not None):
        raise InputError("ingest takes either paths or sql; prune and exclude apply only to paths")
    workers = (
        count_usable_cores() if workers is None else validate_integer("workers", workers, 1, 4096)
    )
    fields, features, walker = normalize_fields(metadata), _get_features(runner), Walker(exclude)
    with ExitStack() as stack:
        if paths is None:
            paths = stack.enter_context(
                closing(user_queries.iter_query_rows(runner.connector, str(sql)))
            )
        sources = Sources(paths, fields, walker)
        reader_count = min(workers, _MAX_READER_THREADS)
        readers = stack.enter_context(ThreadPoolExecutor(reader_count, "eulerdb-read"))
        executor = executor or stack.enter_context(ThreadPoolExecutor(workers, "eulerdb"))
        pipeline = Pipeline(runner, features, store_originals, workers, readers, executor, progress)
        report = pipeline.run(sources, walker)
    is_all_failed = report.failed and not report.added + report.updated + report.unchanged
    if is_all_failed and not (prune and walker.roots):
        return report  # a mistyped path creates no collection
    runner.run_write(lambda writer: None, lambda: features)
    if prune:
        confirm = prune if callable(prune) else lambda keys: True
        report.pruned, report.kept = prune_rows(runner, walker, pipeline.device_pairs, confirm)
    runner.run_write(Writer.finish_bulk_load)
    return report


class Pipeline:
    """One ingest. The stages are the methods below `_store_candidates`, in their order."""

    def __init__(
        self,
        runner: TransactionRunner,
        features: list[Feature],
        store_originals: bool,
        worker_count: int,
        readers: Executor,
        extractors: Executor,
        progress: Callable[[Report], object],
    ) -> None:
        self._runner, self._features, self._store_originals = runner, features, store_originals
        self._worker_count, self._readers, self._extractors = worker_count, readers, extractors
        self._feature_names = [feature.name for feature in features]
        self._has_learned = any(feature.learned for feature in features)
        self._progress, self._report, self._has_started = progress, Report(), False
        self._compactor = BackgroundCompactor(runner)
        self._pending_refreshes: list[tuple[ImageInput, bytes]] = []
        self._deferred: list[tuple[ImageInput, moves.Location]] = []
        self._deferred_bytes = 0
        self._may_have_moved: dict[bytes, bool] = {}  # by digest
        self._moved_keys: set[str] = set()
        self.device_pairs: DevicePairs = set()

    def run(self, sources: Sources, walker: Walker) -> Report:
        report = self._report
        candidates = self._select_candidates(self._select_distinct(sources))
        if sources.is_path_list:
            candidates = self._count_candidates(candidates)
        self._has_started = True
        self._progress(report)
        self._store_candidates(candidates, defer_moves=True)
        if self._deferred:
            links = self._apply_moves(walker)
            deferred_sources = (source for source, _ in self._deferred)
            self._store_candidates(self._select_candidates(deferred_sources), defer_moves=False)
            writes.merge_fields(self._runner, links)
        self._compactor.join()
        report.total = report.done
        return report

    def _select_distinct(self, sources: Sources) -> Iterator[ImageInput]:
        """Drop failures, skipped files and repeated keys."""
        image_hashes: dict[str, int] = {}
        for source in sources:
            if isinstance(source, Failure):
                self._report.failed.append(source)
            elif isinstance(source, SkippedFile):
                self._report.skipped_files.append(source)
            else:
                image_hash = hash(source.payload.digest if source.payload else _get_path(source))
                if source.key not in image_hashes:
                    image_hashes[source.key] = image_hash
                    yield source
                elif image_hashes[source.key] != image_hash:
                    reason = "duplicate key in one ingest call, with a different image"
                    self._report.failed.append(Failure(source.key, reason))

    def _select_candidates(self, sources: Iterable[ImageInput]) -> Iterator[Candidate]:
        """Drop the files whose stamps are as stored, and those that are not images."""
        for batch in iter_batches(sources, _get_payload_size, _LOOKUP_FILES, _BATCH_BYTES):
            states: dict[str, KeyState] = {}
            with suppress(NotFoundError):
                keys = [source.key for source in batch]
                states = self._runner.run_read(partial(origins.find_key_states, keys=keys))
            for source in batch:
                stored, file = states.get(source.key), source.file
                if stored and file and self._has_stored_stamp(source, stored):
                    self.device_pairs.add((stored.device, file.device))
                    if stored.decoder_version >= DECODER_VERSION:
                        self._keep_unchanged(source, stored)
                        continue
                if file and not has_image_extension(file.path) and not _may_be_image(source):
                    self._report.skipped_files.append(SkippedFile(file.path, "not an image"))
                else:
                    yield Candidate(source, stored)

    def _count_candidates(self, candidates: Iterable[Candidate]) -> Iterator[Candidate]:
        """List all candidates at once, to set the report's `total` and `bytes_to_read`."""
        queue, report = deque(candidates), self._report
        report.total = report.done + len(self._pending_refreshes) + len(queue)
        report.bytes_to_read = sum(
            source.size
            for source, stored in queue
            if not (stored and self._has_stored_stamp(source, stored))
        )
        return (queue.popleft() for _ in range(len(queue)))

    def _store_candidates(self, candidates: Iterable[Candidate], defer_moves: bool) -> None:
        collect = partial(iter_results, failures=self._report.failed, min_count=self._worker_count)
        max_extractions = 2 * _SMALL_BATCH_FILES if self._has_learned else _BATCH_FILES
        with ExitStack() as stack:
            reads = self._submit_reads(candidates)
            loaded = collect(reads, max_count=_SMALL_BATCH_FILES, max_bytes=_BATCH_BYTES // 2)
            changed = self._select_changed(stack.enter_context(closing(loaded)))
            extractions = self._submit_extractions(changed, defer_moves)
            extracted = collect(extractions, max_count=max_extractions, max_bytes=2 * _BATCH_BYTES)
            self._write_images(self._add_learned(stack.enter_context(closing(extracted))))
        self._flush_refreshes()

    def _submit_reads(
        self, candidates: Iterable[Candidate]
    ) -> Iterator[PendingTask[Candidate, LoadedImage | None]]:
        for candidate in candidates:
            source = candidate.source
            result = (
                load_image(source)
                if source.payload
                else self._readers.submit(_load_if_image, source)
            )
            yield PendingTask(source.key, source.size, candidate, result)

    def _select_changed(
        self, loaded: Iterable[tuple[Candidate, LoadedImage | None]]
    ) -> Iterator[ChangedImage]:
        """Drop the images whose bytes are as stored and still decode the same."""
        for (source, stored), image in loaded:
            if image is None:
                self._report.skipped_files.append(SkippedFile(source.key, "not an image"))
            elif (
                stored
                and stored.digest == image.digest
                and (stored.has_original or not self._store_originals)
                and not is_outdated(image.data, stored.decoder_version)
            ):
                self._keep_unchanged(image.source, stored)
            else:
                yield ChangedImage(image, stored)

    def _submit_extractions(
        self, changed: Iterable[ChangedImage], defer_moves: bool
    ) -> Iterator[PendingTask[LoadedImage, Extraction]]:
        """Defer possible moves, reuse the features of identical bytes, and extract the rest."""
        for batch in iter_batches(changed, _get_data_size, _SMALL_BATCH_FILES, _BATCH_BYTES // 4):
            extractions: dict[bytes, Extraction | None] = {}
            with suppress(NotFoundError):
                images = [image for image, _ in batch]
                extractions = self._runner.run_read(partial(read_stored_extractions, images=images))
                if defer_moves:
                    self._check_stored_files(extractions)
            for image, stored in batch:
                if defer_moves and self._defer_if_move(image, stored):
                    continue
                result = extractions.get(image.digest) or self._extractors.submit(
                    extract_image, image.data, image.digest, self._feature_names
                )
                yield PendingTask(image.source.key, len(image.data), image, result)

    def _add_learned(
        self, extracted: Iterable[tuple[LoadedImage, Extraction]]
    ) -> Iterator[ExtractedImage]:
        max_count = _SMALL_BATCH_FILES if self._has_learned else 1
        for batch in iter_batches(extracted, _get_data_size, max_count, _BATCH_BYTES):
            images, extractions = zip(*batch)
            embedders, names = self._runner.embedders, self._feature_names
            completed = add_learned_features(embedders, names, extractions)
            yield from map(ExtractedImage, images, completed, strict=True)

    def _write_images(self, images: Iterable[ExtractedImage]) -> None:
        # A caller's connection cannot be used from a second thread, so its writes compact inline.
        runner, report = self._runner, self._report
        policy = (
            CompactionPolicy.BULK
            if runner.connector.is_caller_connection
            else CompactionPolicy.NEVER
        )
        for batch in iter_batches(images, _get_data_size, _BATCH_FILES, _BATCH_BYTES):
            replaced_keys, self._feature_names = writes.put_images(
                runner, batch, self._features, self._store_originals, policy
            )
            if policy == CompactionPolicy.NEVER:
                self._compactor.notify_stored(len(batch))
            report.added += len(batch) - len(replaced_keys)
            report.updated += len(replaced_keys)
            report.moved += len(replaced_keys & self._moved_keys)
            self._progress(report)

    def _check_stored_files(self, digests: Iterable[bytes]) -> None:
        """Record for each of `digests`, once, whether a file that had it may have moved."""
        if unchecked := [digest for digest in digests if digest not in self._may_have_moved]:
            rows = self._runner.run_read(partial(origins.find_rows_by_digest, digests=unchecked))
            self._may_have_moved |= dict.fromkeys(unchecked, False)
            self._may_have_moved |= {row.digest: True for row in rows if moves.may_have_moved(row)}

    def _defer_if_move(self, image: LoadedImage, stored: KeyState | None) -> bool:
        """Defer a file that displaces a row, or has the bytes of a row that may have moved."""
        source, data, digest = image
        if source.file is None or source.file.path != source.key:
            return False
        if not (stored.digest != digest if stored else self._may_have_moved.get(digest)):
            return False
        location = moves.Location(source.file, digest)
        self._deferred_bytes += len(data)
        if self._deferred_bytes <= _MAX_DEFERRED_BYTES:
            source = source._replace(payload=Payload(data, digest))
        self._deferred.append((source, location))
        return True

    def _apply_moves(self, walker: Walker) -> list[tuple[str, str]]:
        """Commit the moves, planned again after a concurrent write. Return `MovePlan.links`."""
        locations = [location for _, location in self._deferred]
        while True:
            plan = moves.plan_moves(self._runner, locations, walker, self.device_pairs)
            if writes.apply_moves(self._runner, plan.moves):
                self._moved_keys = {move.destination.path for move in plan.moves}
                return plan.links

    def _has_stored_stamp(self, source: ImageInput, stored: KeyState) -> bool:
        """Return whether the file is unchanged, and its original is stored if that is requested."""
        return (
            source.file is not None
            and stored.stamp is not None
            and source.file.stamp == stored.stamp
            and (stored.has_original or not self._store_originals)
        )

    def _keep_unchanged(self, source: ImageInput, stored: KeyState) -> None:
        """Count an image whose features are current, after any update of its fields or origin."""
        if (
            source.fields
            or source.replaces_fields
            or stored.stamp != (source.file.stamp if source.file else None)
            or stored.decoder_version < DECODER_VERSION
        ):
            self._pending_refreshes.append((source._replace(payload=None), stored.digest))
            if len(self._pending_refreshes) >= _BATCH_FILES:
                self._flush_refreshes()
        else:
            self._count_unchanged(source.key)

    def _flush_refreshes(self) -> None:
        if self._pending_refreshes:
            writes.refresh_images(self._runner, self._pending_refreshes, self._store_originals)
            for source, _ in self._pending_refreshes:
                self._count_unchanged(source.key)
            self._pending_refreshes = []
            if self._has_started:
                self._progress(self._report)

    def _count_unchanged(self, key: str) -> None:
        if key in self._moved_keys:
            self._report.updated += 1
            self._report.moved += 1
        else:
            self._report.unchanged += 1


def _get_features(runner: TransactionRunner) -> list[Feature]:
    features = list(runner.get_image_features())
    require_embedders(runner.embedders, [feature.name for feature in features])
    return features


def _get_path(source: ImageInput) -> str | None:
    return source.file.path if source.file else None


def _get_payload_size(source: ImageInput) -> int:
    return len(source.payload.data) if source.payload else 0


def _get_data_size(pair: tuple[LoadedImage, object]) -> int:
    return len(pair[0].data)


def _may_be_image(source: ImageInput) -> bool:
    file = source.file
    return file is None or file.is_named or is_image_candidate(file.path)


def _load_if_image(source: ImageInput) -> LoadedImage | None:
    return load_image(source) if _may_be_image(source) else None
