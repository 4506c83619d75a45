"""Adding a feature to a collection that has images."""

from concurrent.futures import ThreadPoolExecutor

from eulerdb.arrays import Array
from eulerdb.engine.originals import read_verified_bytes
from eulerdb.engine.transactions import TransactionRunner
from eulerdb.engine.writer import Writer
from eulerdb.errors import InputError
from eulerdb.features.learned import Embedder, create_learned_feature
from eulerdb.features.registry import are_compatible, resolve_feature
from eulerdb.features.spec import Feature
from eulerdb.ingest.extraction import (
    Extraction,
    add_learned_features,
    count_usable_cores,
    extract_image,
)
from eulerdb.store.contents import Original


def add_feature(runner: TransactionRunner, feature: Feature | Embedder | str) -> TransactionRunner:
    """Compute `feature` for every item. Return a runner that can compute it for new images."""
    requested = create_learned_feature(feature) if callable(feature) else resolve_feature(feature)
    name = requested.name
    if not requested.from_images:
        raise InputError("only a feature of images can be added, not your own vectors")
    if callable(feature):
        embedders = {**runner.embedders, name: feature}
        runner = TransactionRunner(runner.connector, runner.cache, runner.name, (), embedders)

    def extract_original(original: Original) -> Extraction:
        return extract_image(read_verified_bytes(original), original.digest, [name])

    def compute_vectors(originals: list[Original]) -> list[Array]:
        extractions = list(pool.map(extract_original, originals))
        extractions = add_learned_features(runner.embedders, [name], extractions)
        return [extraction.vectors[name] for extraction in extractions]

    def write_feature(writer: Writer) -> None:
        existing = {
            stored.name: stored for stored in runner.get_image_features(writer.schema.features)
        }
        if name not in existing:
            writer.add_feature(requested, compute_vectors)
        elif not are_compatible(requested, existing[name]):
            raise InputError(f"collection {runner.name!r} has another version of {name!r}")

    with ThreadPoolExecutor(count_usable_cores()) as pool:
        runner.for_collection(runner.name).run_write(write_feature)
    return runner
