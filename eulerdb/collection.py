"""The public methods of a collection. Each validates its arguments and delegates."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from eulerdb.arrays import Array
from eulerdb.engine import check, inspection
from eulerdb.engine.originals import fetch_original, read_verified_bytes
from eulerdb.engine.reader import IndexReader
from eulerdb.engine.transactions import TransactionRunner
from eulerdb.engine.writer import Writer
from eulerdb.errors import InputError, NotFoundError
from eulerdb.features.learned import Embedder
from eulerdb.features.registry import IMAGE_FEATURES
from eulerdb.features.spec import Feature
from eulerdb.media.sources import ImageSource
from eulerdb.search.nearest import search_by_key, search_nearest
from eulerdb.search.options import FeatureNames, SearchOptions
from eulerdb.search.query import QueryInput
from eulerdb.search.ranges import search_range
from eulerdb.search.results import Explanation, Hits
from eulerdb.store import catalog, contents, delta_log, filters, items, text
from eulerdb.store.catalog import CollectionSchema
from eulerdb.store.filters import Where
from eulerdb.store.session import Session
from eulerdb.store.text import Key, Metadata
lazy from eulerdb.duplicates import marks
lazy from eulerdb.duplicates.change_token import compute_change_token
lazy from eulerdb.duplicates.finder import find_groups
lazy from eulerdb.duplicates.quarantine import removal, restoration
lazy from eulerdb.duplicates.quarantine.results import QuarantineReport
lazy from eulerdb.duplicates.results import Groups
lazy from eulerdb.evaluation import scores
lazy from eulerdb.evaluation.labels import Labels
lazy from eulerdb.export import ExportReport, export_originals
lazy from eulerdb.ingest import backfill, pipeline
lazy from eulerdb.ingest.files import PathName, to_file_key
lazy from eulerdb.ingest.report import Report
lazy from eulerdb.ingest.sources import Source
lazy from eulerdb.ingest.vectors import add_vectors
lazy from eulerdb.reports import notebook

_QUERIES_PER_ATTEMPT = 256
_FIRST_PAGE_KEYS, _PAGE_KEYS = 100, 20_000


class Item(NamedTuple):
    """One stored item, as `Collection.get` returns it.

    Attributes:
        key: The item's key.
        metadata: Its fields. An image also has `format`, `width`, `height` and `bytes`.
        vectors: Its stored values, by feature name.

    Example:
        >>> photos.get("sku-17").vectors["euler"]
    """

    key: str
    metadata: dict[str, Any]
    vectors: dict[str, Array]


class Collection:
    """A named set of images, or of vectors, from `Database.collection`. Threads may share one.

    Besides the errors that it lists, any method can raise `ServerError`, `SchemaError` or
    `DamageError`. `len`, `in` and iteration apply to the keys.

    Attributes:
        name: The collection's name.

    Example:
        >>> photos = db.collection("photos")
        >>> photos.ingest("~/Pictures")
        >>> photos.search("query.jpg", k=5).keys
    """

    def __init__(self, runner: TransactionRunner) -> None:
        self._runner = runner
        self.name = runner.name

    def __repr__(self) -> str:
        return f"<eulerdb.Collection {self.name!r}>"

    @property
    def features(self) -> list[Feature]:
        """The stored features or, before the first write, the declared ones."""
        return self._runner.get_features()

    def create(self) -> None:
        """Create the collection now, rather than on its first write, unless it exists.

        Raises:
            InputError: It exists with other features than the declared ones.

        Example:
            >>> db.collection("photos").create()
        """
        self._runner.run_write(
            lambda writer: catalog.lock_collection(writer.session, writer.schema),
            lambda: self._runner.initial_features or [*IMAGE_FEATURES.values()],
        )

    def ingest(
        self,
        paths: Source | None = None,
        *,
        sql: str | None = None,
        metadata: Metadata | None = None,
        originals: bool = True,
        exclude: str | Iterable[str] = (),
        prune: bool | Callable[[list[str]], bool] = False,
        workers: int | None = None,
        executor: Executor | None = None,
        progress: Callable[[Report], object] = lambda report: None,
    ) -> Report:
        """Store many images, or update those that are stored. Each batch commits by itself.

        Args:
            paths: A file or directory; an iterable of paths, images, `(key, image)` or `(key,
                image, metadata)` records; or a dict of images by key.
            sql: Instead of `paths`, a query on the same database. Its columns are a key, the bytes
                or a path, and any metadata.
            metadata: Fields to set on every image.
            originals: Whether to store the original bytes, besides the thumbnail and the features.
            exclude: Glob patterns of files and directories to skip.
            prune: Whether to delete the items whose files are missing under `paths`; or a function
                that gets their keys and returns that decision.
            workers: The number of images to process at once. The default is the number of cores.
            executor: Where to extract the features, such as on a Dask cluster.
            progress: Called with the `Report` so far.

        Returns:
            The counts by outcome. An unreadable image is listed in `failed`, and raises nothing.

        Raises:
            InputError: Both or neither of `paths` and `sql` is given, or the collection holds
                vectors.

        Example:
            >>> report = photos.ingest("~/Pictures", exclude="*.gif", originals=False)
            >>> report.added, report.failed
        """
        return pipeline.ingest_images(
            self._runner,
            paths,
            sql=sql,
            metadata=metadata,
            store_originals=originals,
            exclude=exclude,
            prune=prune,
            workers=workers,
            executor=executor,
            progress=progress,
        )

    def add(
        self,
        image: ImageSource,
        key: Key | None = None,
        metadata: Metadata | None = None,
        *,
        original: bool = True,
    ) -> str:
        """Store one image, replacing any item with the same key.

        Args:
            image: A path, bytes, a binary file, a Pillow image or an array.
            key: The item's key. The default is the absolute path, or else the SHA-256 in hex.
            metadata: A dict of JSON values. Dates become ISO text.
            original: Whether to store the original bytes, besides the thumbnail and the features.

        Returns:
            The key.

        Raises:
            ImageError: `image` cannot be read or decoded.
            InputError: `key` or `metadata` is invalid, or the collection holds vectors.

        Example:
            >>> photos.add(upload_bytes, key="sku-17", metadata={"shop": "north"})
        """
        return pipeline.add_image(self._runner, image, key, metadata, original)

    def add_vectors(
        self, keys: Iterable[Key], vectors: Any, metadata: Sequence[Metadata | None] | None = None
    ) -> None:
        """Store a vector for each key, replacing any item with that key, in one transaction.

        Args:
            keys: The items' distinct keys.
            vectors: An array of shape (len(keys), dim), stored as float32. With several features, a
                dict of such arrays by feature name.
            metadata: A dict, or None, for each key.

        Raises:
            InputError: A key is repeated; a shape is wrong; a value is NaN, infinite or beyond
                ±10¹⁷; a vector is zero under cosine; or the collection holds images.

        Example:
            >>> points.add_vectors(["a", "b"], np.eye(2, 128), [{"shop": "north"}, None])
        """
        add_vectors(self._runner, keys, vectors, metadata)

    def delete(self, keys: Key | Iterable[Key]) -> int:
        """Delete items from the database. Files are never touched.

        Args:
            keys: One key, or several. Those that are not stored are ignored.

        Returns:
            The number of keys that existed.

        Raises:
            NotFoundError: The collection does not exist.

        Example:
            >>> photos.delete(["sku-17", "sku-18"])
        """
        normalized_keys = text.normalize_keys(keys)
        return self._runner.run_write(lambda writer: writer.delete_keys(normalized_keys))

    def update_metadata(self, key: Key, metadata: Metadata, *, replace: bool = False) -> None:
        """Set fields of one item.

        Args:
            key: The item's key.
            metadata: The fields to set, as a dict of JSON values.
            replace: Whether to remove your other fields. By default they are kept.

        Raises:
            InputError: `metadata` is not a dict of JSON values.
            NotFoundError: The collection or the key does not exist.

        Example:
            >>> photos.update_metadata("sku-17", {"sold": True})
        """
        stored_key = text.normalize_key(key)
        text.encode_metadata(metadata)
        self._runner.run_write(
            lambda writer: writer.update_metadata(stored_key, metadata or {}, replace)
        )

    def search(
        self,
        query: Any = None,
        k: int = 10,
        *,
        key: Key | None = None,
        where: Where | None = None,
        feature: FeatureNames = None,
        plan: str | None = None,
        recall: float = 0.95,
    ) -> Hits:
        """Find the items nearest to an image, a vector or a stored item.

        Args:
            query: A vector, or an image in any form that `add` takes.
            k: The maximum number of hits.
            key: Instead of `query`, the key of a stored item, which is excluded from the hits.
            where: A filter on metadata, such as `{"shop": "north", "price": {"$lt": 10}}`.
            feature: The name of one feature, or a list of names. By default an image is searched by
                all: copies come first, then look-alikes.
            plan: "auto" (the default), "tree", "scan", "filter" or "cluster".
            recall: Above 12 dimensions, the mean fraction of the true neighbours to find. 1 is
                exact.

        Returns:
            The hits, nearest first.

        Raises:
            InputError: Both or neither of `query` and `key` is given, or an option is invalid.
            ImageError: `query` cannot be read or decoded.
            NotFoundError: The collection or the key does not exist.

        Example:
            >>> for hit in photos.search("query.jpg", k=5, where={"shop": "north"}):
            ...     print(hit.key, hit.distance, hit.copy)
        """
        options = SearchOptions(feature, plan, where)
        if (query is None) == (key is None):
            raise InputError("search takes either a query or a key")
        if key is not None:
            stored_key = text.normalize_key(key)
            hits = self._runner.run_search(
                lambda reader: search_by_key(reader, options, stored_key, k, recall)
            )
        else:
            inputs = [QueryInput(query, self._runner.embedders)]
            (hits,) = self._runner.run_search(
                lambda reader: search_nearest(reader, options, inputs, k, recall)
            )
        return self._attach_renderer(hits)

    def search_many(
        self,
        queries: Iterable[Any],
        k: int = 10,
        *,
        where: Where | None = None,
        feature: FeatureNames = None,
        plan: str | None = None,
        recall: float = 0.95,
    ) -> list[Hits]:
        """Run `search` for each of several queries. Vector queries share their SQL statements.

        Args:
            queries: Images or vectors, such as the rows of a 2-d array.
            k, where, feature, plan, recall: As in `search`, for every query.

        Returns:
            The hits of each query, in the order of `queries`.

        Raises:
            InputError: `queries` is not an iterable of queries, or an option is invalid.
            ImageError: A query cannot be read or decoded.
            NotFoundError: The collection does not exist.

        Example:
            >>> [hits.keys for hits in points.search_many(array[:100], k=3)]
        """
        if isinstance(queries, str | bytes) or not isinstance(queries, Iterable):
            raise InputError("search_many takes a list of queries")
        options, results = SearchOptions(feature, plan, where), []
        for batch in batched(queries, _QUERIES_PER_ATTEMPT, strict=False):
            inputs = [QueryInput(query, self._runner.embedders) for query in batch]
            results += self._runner.run_search(
                partial(search_nearest, options=options, inputs=inputs, k=k, recall=recall)
            )
        return list(map(self._attach_renderer, results))

    def range(
        self,
        query: Any = None,
        alpha: float | None = None,
        *,
        fraction: float | None = None,
        box: Any = None,
        radius: float | None = None,
        where: Where | None = None,
        feature: str | None = None,
        plan: str | None = None,
    ) -> Hits:
        """Find every item in a box or a ball. The result is always exact.

        Give exactly one of `alpha`, `fraction`, `box` and `radius`. A box needs at most 12
        dimensions and an Lp metric.

        Args:
            query: The centre, as a vector or an image. With `box` it is optional, and sets only the
                order of the hits.
            alpha: A box of ±2√3·alpha·σ on each axis, where σ is that axis's standard deviation.
            fraction: The smallest box of those proportions that contains this fraction of the
                items.
            box: The (low, high) of each axis, both inclusive.
            radius: The maximum distance from `query`.
            where, plan: As in `search`.
            feature: The name of the feature. The default is the first, which for images is "euler".

        Returns:
            The hits, nearest first. After a search by box, their attribute `box` has its edges.

        Raises:
            InputError: There is not exactly one extent, or the feature does not support it.
            ImageError: `query` cannot be read or decoded.
            NotFoundError: The collection does not exist.

        Example:
            >>> photos.range("query.jpg", alpha=0.1).keys
        """
        options = SearchOptions(feature, plan, where)
        source = None if query is None else QueryInput(query, self._runner.embedders)
        extents = {"alpha": alpha, "fraction": fraction, "box": box, "radius": radius}
        hits = self._runner.run_search(
            lambda reader: search_range(reader, options, source, extents)
        )
        return self._attach_renderer(hits)

    def explain(self, query: Any = None, k: int = 10, **options: Any) -> Explanation:
        """Run `search`, or `range` if `options` has one of its extents, and measure it.

        Args:
            query, k: As in `search`. A range search ignores `k`.
            **options: The other arguments of `search` or `range`.

        Returns:
            The hits, the plan, the amounts read, and the elapsed time.

        Raises:
            Error: Any error of `search` or `range`.

        Example:
            >>> print(photos.explain("query.jpg", feature="euler", plan="cluster"))
        """
        extents = {name: options.pop(name, None) for name in ("alpha", "fraction", "box", "radius")}
        is_range = any(extent is not None for extent in extents.values())
        if is_range:
            options.pop("recall", None)  # a range search is exact
            if options.pop("key", None) is not None:
                raise InputError("a range search takes a query, not a key")
        explanation, start = Explanation(), time.perf_counter()
        traced = Collection(self._runner.with_trace(explanation))
        explanation.hits = (
            traced.range(query, **extents, **options)
            if is_range
            else traced.search(query, k, **options)
        )
        explanation.milliseconds = 1000 * (time.perf_counter() - start)
        return explanation

    def duplicates(
        self,
        against: Collection | str | None = None,
        *,
        relation: str | None = None,
        prefer: PathName | Iterable[PathName] = (),
        progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> Groups:
        """Group the duplicates in this collection, or between it and another. It deletes nothing.

        Args:
            against: A second collection, or its name. Only groups that span both are returned.
            relation: The weakest relation of a member to its group's `keep`. With "identical" or
                "equivalent", every member but `keep` is removable. "copy" adds edited copies, and
                "variant" other shots of a scene. The default is "equivalent", or "copy" with
                `against`.
            prefer: Directories, best first. Among equal files, one in these is kept.
            progress: Called with the number of images done, and their total.

        Returns:
            The groups, in the order of their keys.

        Raises:
            InputError: The collection holds vectors, or `relation` or `prefer` is invalid.
            NotFoundError: A collection does not exist.

        Example:
            >>> for group in photos.duplicates(prefer="~/Pictures/Originals"):
            ...     print(group.keep, [member.key for member in group.members if member.removable])
        """
        runners = self._resolve_runners(against)
        if relation is None:
            relation = "equivalent" if against is None else "copy"
        groups = find_groups(runners, relation, prefer, progress)
        sources = {runner.name: Collection(runner) for runner in reversed(runners)}
        groups.html_renderer = partial(notebook.render_groups, sources)
        return groups

    def quarantine_duplicates(
        self,
        directory: PathName,
        *,
        prefer: PathName | Iterable[PathName] = (),
        confirm: Callable[[QuarantineReport], bool] = lambda plan: True,
        progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> QuarantineReport:
        """Move the removable files of `duplicates` into a directory, and delete their rows.

        Each file and its `keep` are hashed around the move, and `keep` gets the row's fields that
        it lacks. No file is overwritten or deleted. After an interruption, call this again or call
        `restore_quarantine`.

        Args:
            directory: A new or empty directory, or an earlier quarantine of this collection. Files
                keep their paths relative to the common directory of the collection's files.
            prefer: As in `duplicates`.
            confirm: Called with the plan, unless it is empty. If it returns false, the plan is not
                executed.
            progress: Called with the number of images done and their total: first for the search,
                then for the moves.

        Returns:
            The moved files, and the skipped ones with their reasons. A file that cannot be moved
            raises nothing.

        Raises:
            InputError: `directory` is unsafe or belongs to another collection, `prefer` is invalid,
                the collection holds vectors, or the database was opened on your Connection.
            NotFoundError: The collection does not exist.
            Error: The manifest is corrupt, cannot be opened, or is locked by another run.

        Example:
            >>> photos.quarantine_duplicates("~/Quarantine", confirm=lambda plan: plan.moved < 100)
        """
        return removal.quarantine_duplicates(self._runner, directory, prefer, confirm, progress)

    def restore_quarantine(
        self,
        directory: PathName,
        *,
        progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> QuarantineReport:
        """Put back the files and rows that `quarantine_duplicates` removed.

        The fields that were carried to `keep` are removed from it, unless they have changed since.
        No file is overwritten. A second call restores only what the first one did not.

        Args:
            directory: The quarantine directory.
            progress: Called with the number of files done and their total.

        Returns:
            The restored files, and those that are missing, changed or blocked by another file.

        Raises:
            InputError: `directory` belongs to another collection, the collection holds vectors, or
                the database was opened on your Connection.
            NotFoundError: The collection does not exist, or `directory` has no manifest.
            Error: The manifest is corrupt, cannot be opened, or is locked by another run.

        Example:
            >>> photos.restore_quarantine("~/Quarantine").skipped_files
        """
        return restoration.restore_quarantine(self._runner, directory, progress)

    def not_duplicate(
        self,
        key: Key,
        others: Key | Iterable[Key],
        *,
        against: Collection | str | None = None,
        undo: bool = False,
    ) -> None:
        """Mark an image as no duplicate of others, so that `duplicates` keeps them apart.

        The mark applies to the images' bytes, and so in every collection of the database.

        Args:
            key: The image's key. With `against`, it is looked up in this collection first.
            others: One key, or several. With `against`, they are looked up there first.
            against: A second collection, or its name.
            undo: Whether to remove the mark instead.

        Raises:
            NotFoundError: A collection or a key does not exist.

        Example:
            >>> photos.not_duplicate("burst-1", ["burst-2", "burst-3"])
        """
        keys = text.normalize_key(key), text.normalize_keys(others)
        marks.record_exclusion(self._resolve_runners(against), *keys, undo)

    def list_marks(self) -> list[marks.Mark]:
        """Return the marks of `not_duplicate` that concern this collection, newest first.

        Raises:
            NotFoundError: The collection does not exist.

        Example:
            >>> [(mark.key, mark.others) for mark in photos.list_marks()]
        """
        return self._runner.run_read(marks.list_marks)

    def undo_mark(self, mark_id: str) -> bool:
        """Remove one mark of `not_duplicate`, and return whether it existed.

        Args:
            mark_id: The `id` of a mark from `list_marks`.

        Raises:
            NotFoundError: The collection does not exist.

        Example:
            >>> photos.undo_mark(photos.list_marks()[0].id)
        """
        return marks.undo_mark(self._runner, mark_id)

    def fetch_change_token(self) -> str:
        """Return a token that changes with any item, any mark, or the status of any item's file.

        A result of `duplicates` is current while the token equals one fetched before that call.
        This scans the items and calls `stat` for each file, but reads no image.

        Raises:
            NotFoundError: The collection does not exist.

        Example:
            >>> token, groups = photos.fetch_change_token(), photos.duplicates()
            >>> is_current = photos.fetch_change_token() == token
        """
        return compute_change_token(self._runner)

    def evaluate(
        self,
        labels: Labels | None = None,
        k: int = 10,
        *,
        queries: int | Iterable[Key] = 200,
        progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> scores.Evaluation:
        """Measure how well each feature finds the items that have the query's label.

        Args:
            labels: A CSV file of keys and labels, a directory with a subdirectory for each label,
                or a dict of labels by key. By default, a label is the name of the file's directory.
            k: The number of hits that precision is measured on.
            queries: The number of stored items to search by, or their keys.
            progress: Called with the number of steps done and their total.

        Returns:
            Each feature's scores, and which features to keep.

        Raises:
            InputError: There are fewer than two labels, or no two items share one.
            Error: The CSV file is unreadable or ambiguous.
            NotFoundError: The collection does not exist.

        Example:
            >>> photos.evaluate("labels.csv", k=5).keep
        """
        return scores.evaluate_features(self, labels, k, queries, progress)

    def get(self, key: Key) -> Item:
        """Return one item's metadata and vectors.

        Args:
            key: The item's key.

        Raises:
            NotFoundError: The collection or the key does not exist.

        Example:
            >>> photos.get("sku-17").metadata["width"]
        """
        stored_key = text.normalize_key(key)

        def read_item(reader: IndexReader) -> Item:
            stored = reader.fetch_item(stored_key)
            indexes = reader.schema.supported_indexes
            rows = reader.fetch_vectors_by_feature(list(indexes.values()), np.array([stored.id]))
            vectors = {
                feature: index.space.to_item_value(rows[feature].stored)
                for feature, index in indexes.items()
            }
            return Item(stored_key, stored.metadata, vectors)

        return self._runner.run_search(read_item)

    def resolve_key(self, key: Key) -> str:
        """Return the stored key that a key or a file's path refers to.

        Args:
            key: A key, or a path that may be relative or start with `~`.

        Returns:
            The absolute path if that is stored and `key` is not; otherwise `key` as text.

        Raises:
            NotFoundError: The collection does not exist.

        Example:
            >>> photos.delete(photos.resolve_key("~/Pictures/cat.jpg"))
        """
        stored_key = text.normalize_key(key)
        if stored_key in self or (path := to_file_key(stored_key)) not in self:
            return stored_key
        return path

    def image(self, key: Key, *, from_file: bool = True) -> bytes:
        """Return an image's original bytes.

        Args:
            key: The item's key.
            from_file: Whether to read the item's file if no original is stored.

        Raises:
            NotFoundError: The key does not exist; or no original is stored, and the file is
                missing, changed or not to be read.

        Example:
            >>> Image.open(io.BytesIO(photos.image("sku-17")))
        """
        original = fetch_original(self._runner, text.normalize_key(key))
        return read_verified_bytes(original if from_file else original._replace(path=None))

    def thumbnail(self, key: Key) -> bytes:
        """Return an image's stored JPEG of at most 256 pixels a side, without EXIF.

        Args:
            key: The item's key.

        Raises:
            NotFoundError: The collection has no image with this key.

        Example:
            >>> Path("small.jpg").write_bytes(photos.thumbnail("sku-17"))
        """
        for preview in self.previews([key]).values():
            return preview.thumbnail
        raise NotFoundError(f"collection {self.name!r} has no image {text.normalize_key(key)!r}")

    def previews(self, keys: Iterable[Key]) -> dict[str, contents.Preview]:
        """Return the thumbnails and the original sizes of several images, by key.

        Args:
            keys: The items' keys. Those that are not stored images are omitted from the result.

        Raises:
            NotFoundError: The collection does not exist.

        Example:
            >>> photos.previews(hits.keys)[hits[0].key].thumbnail
        """
        return self._runner.run_read(
            partial(contents.fetch_previews, keys=text.normalize_keys(keys))
        )

    def export(
        self,
        folder: PathName,
        keys: Key | Iterable[Key] | None = None,
        *,
        where: Where | None = None,
        progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> ExportReport:
        """Write originals into a directory, byte for byte. No file is ever overwritten.

        Args:
            folder: The output directory, which is created if necessary.
            keys: The keys to export. The default is all.
            where: Instead of `keys`, a filter as in `search`.
            progress: Called with the number of images done and their total.

        Returns:
            Each key's file. An image that cannot be written is listed in `failed`.

        Raises:
            InputError: Both `keys` and `where` are given, or the collection holds vectors.
            NotFoundError: The collection does not exist.
            Error: The output directory cannot be created.

        Example:
            >>> photos.export("~/recovered", where={"shop": "north"}).files
        """
        if keys is not None and where is not None:
            raise InputError("export takes keys or where, not both")
        selected_keys = list(self.keys(where)) if keys is None else text.normalize_keys(keys)
        return export_originals(self._runner, folder, selected_keys, progress)

    def count(self, where: Where | None = None) -> int:
        """Return the number of items.

        Args:
            where: Count only the items that pass this filter, as in `search`.

        Raises:
            InputError: `where` is invalid.
            NotFoundError: The collection does not exist.

        Example:
            >>> photos.count({"format": "JPEG"})
        """
        return self._runner.run_read(
            partial(items.count_items, where=filters.compile_filter(where))
        )

    def keys(self, where: Where | None = None, *, after: Key | None = None) -> Iterator[str]:
        """Yield the keys in order, fetching a page at a time.

        Args:
            where: Yield only the keys that pass this filter, as in `search`.
            after: Start after this key.

        Raises:
            InputError: `where` is invalid.
            NotFoundError: The collection does not exist.

        Example:
            >>> list(photos.keys({"$key": {"$prefix": "/photos/2024/"}}))
        """
        read_page = partial(items.list_keys_after, where=filters.compile_filter(where))
        last_key, limit = "" if after is None else text.normalize_key(after), _FIRST_PAGE_KEYS
        while page := self._runner.run_read(partial(read_page, last=last_key, limit=limit)):
            yield from page
            last_key, limit = page[-1], _PAGE_KEYS

    def __len__(self) -> int:
        return self.count()

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[str]:
        return self.keys()

    def __contains__(self, key: Key) -> bool:
        return bool(
            self._runner.run_read(partial(items.find_items, keys=[text.normalize_key(key)]))
        )

    def info(self) -> dict[str, Any]:
        """Return the sizes of the collection and its trees.

        Returns:
            A dict of `collection` (the name), `items` (their number), `pending` (the changes that
            await compaction) and `features` (each one's settings and tree sizes).

        Raises:
            NotFoundError: The collection does not exist.

        Example:
            >>> [(tree["name"], tree["clusters"]) for tree in photos.info()["features"]]
        """

        def read_info(session: Session, schema: CollectionSchema) -> dict[str, Any]:
            return {
                "collection": self.name,
                "items": items.count_items(session, schema, None),
                "pending": delta_log.fetch_delta_log_stats(session, schema).entries,
                "features": [
                    index.feature.to_json() | catalog.summarize_tree(session, index)
                    for index in schema.indexes.values()
                ],
            }

        return self._runner.run_read(read_info)

    def tree(self, feature: str | None = None) -> inspection.TreeView:
        """Return a read-only view of one feature's tree.

        Args:
            feature: The name of the feature. The default is the first.

        Raises:
            InputError: The collection has no such feature.
            NotFoundError: The collection does not exist.

        Example:
            >>> photos.tree("euler").depth
        """
        return inspection.TreeView(self._runner, feature)

    def check(self) -> int:
        """Verify the invariants of the indexes and the stored bytes.

        Returns:
            The number of items.

        Raises:
            DamageError: An invariant is violated.
            NotFoundError: The collection does not exist.

        Example:
            >>> photos.check()
        """
        return self._runner.run_read(check.check_collection)

    def reindex(self, feature: str | None = None, **settings: float | None) -> None:
        """Rebuild trees, to change their settings or repair corruption. Searches can continue.

        Args:
            feature: The name of the feature. The default is all.
            **settings: New values of `min_size`, `max_size` or `dist_threshold`, as in `Euler`.

        Raises:
            InputError: The feature is unknown, or a setting is unknown or invalid.
            NotFoundError: The collection does not exist.

        Example:
            >>> photos.reindex("euler", min_size=20, max_size=30, dist_threshold=300)
        """
        if unknown := settings.keys() - {"min_size", "max_size", "dist_threshold"}:
            raise InputError(f"reindex has no setting {unknown.pop()!r}")
        self._runner.run_write(lambda writer: writer.rebuild_indexes(feature, settings))

    def add_feature(self, feature: Feature | Embedder | str) -> None:
        """Compute one more feature from the stored images, unless the collection has it.

        Args:
            feature: The name of a built-in feature, a `Feature` such as `Euler()`, or an
                `Embedder`.

        Raises:
            InputError: The feature is unknown, or the collection holds vectors.
            NotFoundError: The collection does not exist, or an image has neither a stored original
                nor an unchanged file.

        Example:
            >>> photos.add_feature("sift")
        """
        self._runner = backfill.add_feature(self._runner, feature)

    def drop(self) -> None:
        """Delete the collection and all its items. Files are never touched.

        Raises:
            NotFoundError: The collection does not exist.

        Example:
            >>> db.collection("old").drop()
        """
        self._runner.run_write(Writer.drop_collection)

    def _attach_renderer(self, hits: Hits) -> Hits:
        hits.html_renderer = self._render_html
        return hits

    def _render_html(self, hits: Hits) -> str:
        return notebook.render_hits(self, hits)

    def _resolve_runners(self, against: Collection | str | None) -> list[TransactionRunner]:
        runner = self._runner
        if against is None:
            return [runner]
        other = (
            against._runner if isinstance(against, Collection) else runner.for_collection(against)
        )
        return (
            [runner]
            if (other.cache, other.name) == (runner.cache, runner.name)
            else [runner, other]
        )
