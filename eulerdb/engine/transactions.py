"""Running an operation on a named collection, and retrying it when cached state was stale."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

from eulerdb.engine.cache import ClientCache
from eulerdb.engine.reader import IndexReader
from eulerdb.engine.trace import ReadTrace
from eulerdb.engine.writer import Writer
from eulerdb.errors import InputError, NotFoundError, SchemaError, ServerError
from eulerdb.features.learned import NO_EMBEDDERS, Embedders, create_learned_feature
from eulerdb.features.registry import IMAGE_FEATURES, are_compatible
from eulerdb.features.spec import Feature, UnsupportedFeature
from eulerdb.store import catalog
from eulerdb.store.catalog import CollectionSchema, StaleSnapshotError
from eulerdb.store.connectors import Connector
from eulerdb.store.session import Session
from eulerdb.validation import validate_name

type FeatureFactory = Callable[[], Sequence[Feature]]

_SNAPSHOT_ISOLATION = "REPEATABLE READ READ ONLY"
_MAX_ATTEMPTS = 1000


class _RetryPolicy(NamedTuple):
    writes: bool
    cached_schema_attempts: int
    attempts_without_snapshot: int


# A search tries cached snapshots, then fresh ones, then a fresh schema, then a database snapshot.
_SEARCH = _RetryPolicy(writes=False, cached_schema_attempts=2, attempts_without_snapshot=3)
_READ = _RetryPolicy(writes=False, cached_schema_attempts=0, attempts_without_snapshot=0)
_WRITE = _RetryPolicy(
    writes=True, cached_schema_attempts=1, attempts_without_snapshot=_MAX_ATTEMPTS
)


class TransactionRunner:
    """`declared_features` must match the stored ones. A new collection gets `initial_features`."""

    def __init__(
        self,
        connector: Connector,
        cache: ClientCache,
        name: str,
        features: Sequence[Feature] = (),
        embedders: Embedders = NO_EMBEDDERS,
    ) -> None:
        self.connector, self.cache, self.name = connector, cache, validate_name("collection", name)
        self.embedders, learned = embedders, list(map(create_learned_feature, embedders.values()))
        self.declared_features = [*features, *learned]
        self.initial_features = [
            *(features or (IMAGE_FEATURES.values() if learned else ())),
            *learned,
        ]
        self._trace: ReadTrace | None = None
        self._validated_schema: CollectionSchema | None = None

    def for_collection(self, name: str) -> TransactionRunner:
        return TransactionRunner(self.connector, self.cache, name)

    def with_trace(self, trace: ReadTrace) -> TransactionRunner:
        runner = copy.copy(self)
        runner._trace = trace
        return runner

    def run_search[Result](self, operation: Callable[[IndexReader], Result]) -> Result:
        """Run `operation` on a reader. Its result is returned only once its token is valid."""

        def run_attempt(session: Session, schema: CollectionSchema, attempt: int) -> Result:
            assumed_token = None if attempt else self.cache.tokens.get(schema.id)
            reader = IndexReader(session, self.cache, schema, self._trace, assumed_token)
            result = operation(reader)
            reader.validate_snapshots()
            return result

        return self._run_with_retries(run_attempt, _SEARCH)

    def run_read[Result](self, operation: Callable[[Session, CollectionSchema], Result]) -> Result:
        """Run `operation` in a snapshot, or at the isolation level of a caller's transaction."""
        return self._run_with_retries(lambda session, schema, _: operation(session, schema), _READ)

    def run_write[Result](
        self, operation: Callable[[Writer], Result], get_features: FeatureFactory | None = None
    ) -> Result:
        """Run `operation` on a writer. With `get_features`, a missing collection is created.

        `operation` may be retried, so it must raise nothing after its commit.
        """
        return self._run_with_retries(
            lambda session, schema, _: operation(Writer(session, self.cache, schema)),
            _WRITE,
            get_features,
        )

    def get_features(self) -> list[Feature]:
        """Return the stored features, or `initial_features` if the collection does not exist."""
        try:
            with self.connector.open_session() as session:
                return self._validate_schema(self._load_schema(session)).features
        except NotFoundError:
            return list(self.initial_features)

    def get_image_features(self, features: Sequence[Feature] | None = None) -> Sequence[Feature]:
        """Return `features`, or else the collection's features, which must all be computable.

        Raise `InputError` unless they are features of images.
        """
        if features is None:
            features = self.get_features()
            for feature in features:
                if isinstance(feature, UnsupportedFeature):
                    raise feature.create_error()
        if features and not features[0].from_images:
            raise InputError(f"collection {self.name!r} holds vectors, not images")
        return features or list(IMAGE_FEATURES.values())

    def _run_with_retries[Result](
        self,
        run_attempt: Callable[[Session, CollectionSchema, int], Result],
        policy: _RetryPolicy,
        get_features: FeatureFactory | None = None,
    ) -> Result:
        writes, cached_schema_attempts, attempts_without_snapshot = policy
        with self.connector.open_session(writes=writes) as session:
            session.usage = self._trace
            for attempt in range(_MAX_ATTEMPTS):
                cached = (
                    self.cache.schemas.get(self.name) if attempt < cached_schema_attempts else None
                )
                try:
                    if attempt < attempts_without_snapshot or session.in_transaction:
                        schema = cached or self._load_schema(session, get_features)
                        return run_attempt(session, self._validate_schema(schema), attempt)
                    with session.transaction(_SNAPSHOT_ISOLATION):
                        schema = self._load_schema(session)
                        return run_attempt(session, self._validate_schema(schema), attempt)
                except StaleSnapshotError:
                    session.finish_prefetch()
                except InputError, SchemaError:  # the argument may be valid for a newer schema
                    if cached is None or not self._was_replaced(session, cached):
                        raise
        raise ServerError(
            f"collection {self.name!r} changes faster than this call can read it: "
            "call outside your transaction, or at the level REPEATABLE READ"
        )

    def _load_schema(
        self, session: Session, get_features: FeatureFactory | None = None
    ) -> CollectionSchema:
        cached = self.cache.schemas.get(self.name)
        try:
            schema = catalog.load_schema(session, self.name)
        except NotFoundError:
            if cached is not None:
                self.cache.evict_collection(cached)
            if get_features is None:
                raise
            catalog.create_collection(session, self.name, get_features())
            return self._load_schema(session)
        if cached is not None:
            if (cached.edition, cached.features) == (schema.edition, schema.features):
                return cached
            self.cache.evict_collection(cached)
        self.cache.schemas[self.name] = schema
        return schema

    def _was_replaced(self, session: Session, cached: CollectionSchema) -> bool:
        try:
            return self._load_schema(session) is not cached
        except NotFoundError:
            return True

    def _validate_schema(self, schema: CollectionSchema) -> CollectionSchema:
        if schema is not self._validated_schema:
            for declared in self.declared_features:
                self._validate_feature(schema, declared)
            self._validated_schema = schema
        return schema

    def _validate_feature(self, schema: CollectionSchema, declared: Feature) -> None:
        if declared.learned and declared.name not in schema.indexes:
            raise InputError(
                f"collection {self.name!r} has no feature {declared.name!r} yet: "
                "compute it with add-feature, or leave the model out"
            )
        stored = schema.get_index(declared.name).feature
        if isinstance(stored, UnsupportedFeature):  # only the calls that use it fail
            return
        is_compatible = are_compatible(declared, stored)
        # Once a runner has seen its settings, `reindex` may change them.
        has_settings = declared.tree_settings.items() <= stored.tree_settings.items()
        if not (is_compatible and (has_settings or self._validated_schema)):
            remedy = "change them with reindex" if is_compatible else "use another collection"
            raise InputError(
                f"collection {self.name!r} has {stored.to_json()}, "
                f"not {declared.to_json()}: {remedy}"
            )
