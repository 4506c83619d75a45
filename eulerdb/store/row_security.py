"""Refusing row-level security.

Index blocks hold the keys of all items, and originals are shared between items. Under a policy,
a search would return hidden keys, and a write would delete data that hidden rows refer to.

Statements embed one of the conditions below, so that the check costs no round trip. Where it
holds they return no token or edition, and the retry reaches `require_disabled`.
"""

from eulerdb.errors import SchemaError
from eulerdb.store.session import Session
from eulerdb.store.statements import Statement

# A search must not import `schema`, so a test holds these equal to its tables.
DATA_TABLE_NAMES = (
    "collections",
    "features",
    "items",
    "contents",
    "content_checks",
    "verdicts",
    "feature_values",
    "changes",
    "nodes",
    "blocks",
)

_TABLE_OIDS = [f"'eulerdb.{table}'::regclass" for table in DATA_TABLE_NAMES]
# A transaction's snapshot can predate the ALTER TABLE; row_security_active ignores the snapshot.
_IS_SECURED = "(relrowsecurity OR row_security_active(oid))"

IS_ENABLED = f"""EXISTS (SELECT FROM pg_class
    WHERE oid IN ({", ".join(_TABLE_OIDS)}) AND {_IS_SECURED})"""
# Scans no catalog, for cached searches. It is false for a role that bypasses the policies.
IS_ACTIVE = f"({' OR '.join(f'row_security_active({oid})' for oid in _TABLE_OIDS)})"
# Parsing IS_ACTIVE adds 14% to a cached search that is not prepared, which checks the keys only.
IS_ACTIVE_ON_ITEMS = "row_security_active('eulerdb.items'::regclass)"

_SELECT_SECURED_TABLES = Statement(
    f"""SELECT relname::text FROM pg_class WHERE relname = ANY(:names::name[])
    AND relnamespace = to_regnamespace('eulerdb') AND {_IS_SECURED} ORDER BY 1"""
)


def require_disabled(session: Session) -> None:
    """Raise `SchemaError` if any table has row-level security. Tables may be missing."""
    rows = session.execute(_SELECT_SECURED_TABLES, names=[*DATA_TABLE_NAMES, "alembic_version"])
    if rows:
        tables = [f"eulerdb.{name}" for (name,) in rows]
        raise SchemaError(
            f"row-level security is enabled on {', '.join(tables)}, but eulerdb's index cannot "
            f"honour policies: run ALTER TABLE {tables[0]} DISABLE ROW LEVEL SECURITY, and "
            "separate tenants by database"
        )
