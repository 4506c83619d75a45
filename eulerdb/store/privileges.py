"""Carrying owners and grants over to objects that are dropped and created again."""

from eulerdb.store.session import Session
from eulerdb.store.statements import Statement
lazy from eulerdb.store import schema

# Each of eulerdb's objects, with the sequences of identity columns, and its access control list.
_OBJECTS = """WITH tables AS (SELECT oid FROM pg_class
        WHERE relnamespace = 'eulerdb'::regnamespace AND relname = ANY(:relations::name[])),
    identities AS (SELECT objid FROM pg_depend WHERE deptype = 'i'
        AND classid = 'pg_class'::regclass AND refobjid IN (TABLE tables)),
    objects (kind, name, columns, owner, acl, has_own_owner) AS (
        SELECT CASE relkind WHEN 'S' THEN 'SEQUENCE' ELSE 'TABLE' END,
            format('eulerdb.%I', relname), '', relowner, coalesce(relacl,
                acldefault(CASE relkind WHEN 'S' THEN 's' ELSE 'r' END::"char", relowner)),
            oid IN (TABLE tables)
        FROM pg_class WHERE oid IN (TABLE tables) OR relkind = 'S' AND oid IN (TABLE identities)
        UNION ALL
        SELECT 'TABLE', format('eulerdb.%I', relname), format('(%I)', attname), relowner, attacl,
            false
        FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
        WHERE attrelid IN (TABLE tables) AND attacl IS NOT NULL AND NOT attisdropped
        UNION ALL
        SELECT 'FUNCTION', format('eulerdb.%I(%s)', proname, oidvectortypes(proargtypes)), '',
            proowner, coalesce(proacl, acldefault('f', proowner)), true
        FROM pg_proc
        WHERE pronamespace = 'eulerdb'::regnamespace AND proname = ANY(:functions::name[])),
    grants AS (SELECT *, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM objects, aclexplode(acl))"""
_OWNERS = """SELECT format('ALTER %s %s OWNER TO %s', kind, name, owner::regrole)
    FROM objects WHERE has_own_owner"""
_GRANTS = """SELECT format('GRANT %s %s ON %s %s TO %s %s', privilege_type, columns, kind, name,
    role, CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END) FROM grants"""
_REVOKES = """SELECT DISTINCT format('REVOKE ALL ON %s %s FROM %s CASCADE', kind, name, role)
    FROM grants"""


def read_privileges(session: Session) -> list[str]:
    """Return the statements that reproduce the current owners and grants."""
    return [*_build_statements(session, _OWNERS), *_build_statements(session, _GRANTS)]


def replace_privileges(session: Session, statements: list[str]) -> None:
    """Revoke what default privileges granted, then run the result of `read_privileges`."""
    script = ";".join([*_build_statements(session, _REVOKES), *statements])
    session.driver.execute_script(script.encode())


def _build_statements(session: Session, query: str) -> list[str]:
    rows = session.execute(
        Statement(f"{_OBJECTS} {query}"),
        relations=[*schema.TABLE_NAMES, *schema.VIEW_NAMES, *schema.SEQUENCE_NAMES],
        functions=list(schema.FUNCTION_NAMES),
    )
    return [statement for (statement,) in rows]
