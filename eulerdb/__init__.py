"""Reverse image search and vector search inside any PostgreSQL."""

from eulerdb.errors import (
    DamageError,
    Error,
    ImageError,
    InputError,
    NotFoundError,
    SchemaError,
    ServerError,
)
from eulerdb.features.registry import BUILT_IN_FEATURES, Euler
from eulerdb.features.spec import Feature, Vector

# Lazy, so that `eulerdb --help` imports neither NumPy, numba nor psycopg.
lazy from eulerdb.collection import Collection, Item
lazy from eulerdb.database import Database, connect
lazy from eulerdb.duplicates.comparison import Comparison, compare_images
lazy from eulerdb.duplicates.marks import Mark
lazy from eulerdb.duplicates.quarantine.results import MovedFile, QuarantineReport, UnmovedFile
lazy from eulerdb.duplicates.results import Group, Groups, Member, RetainedPair
lazy from eulerdb.engine.inspection import Node, TreeView
lazy from eulerdb.evaluation.scores import Evaluation, Score
lazy from eulerdb.export import ExportReport
lazy from eulerdb.features.euler import euler_vector
lazy from eulerdb.features.learned import Embedder, Learned
lazy from eulerdb.images import (
    BitPlane,
    Keypoints,
    Rendition,
    compute_bit_planes,
    create_rendition,
    create_thumbnail,
    extract_features,
)
lazy from eulerdb.ingest.report import Failure, KeptRow, Report, SkippedFile
lazy from eulerdb.search.results import Explanation, Hit, Hits
lazy from eulerdb.server import prestart_server, run_psql, start_server, stop_server
lazy from eulerdb.store.contents import Preview

__all__ = [
    "BUILT_IN_FEATURES",
    "BitPlane",
    "Collection",
    "Comparison",
    "DamageError",
    "Database",
    "Embedder",
    "Error",
    "Euler",
    "Evaluation",
    "Explanation",
    "ExportReport",
    "Failure",
    "Feature",
    "Group",
    "Groups",
    "Hit",
    "Hits",
    "ImageError",
    "InputError",
    "Item",
    "KeptRow",
    "Keypoints",
    "Learned",
    "Mark",
    "Member",
    "MovedFile",
    "Node",
    "NotFoundError",
    "Preview",
    "QuarantineReport",
    "Rendition",
    "Report",
    "RetainedPair",
    "SchemaError",
    "Score",
    "ServerError",
    "SkippedFile",
    "TreeView",
    "UnmovedFile",
    "Vector",
    "compare_images",
    "compute_bit_planes",
    "connect",
    "create_rendition",
    "create_thumbnail",
    "euler_vector",
    "extract_features",
    "prestart_server",
    "run_psql",
    "start_server",
    "stop_server",
]
