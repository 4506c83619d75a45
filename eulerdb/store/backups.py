"""Backups of the schema, through pg_dump and pg_restore."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import IO

lazy import sqlalchemy as sa
lazy from sqlalchemy.dialects import postgresql

from eulerdb.errors import Error, InputError, ServerError
from eulerdb.store import catalog, clients, migrate, privileges, row_security
from eulerdb.store.connectors import Connector, create_driver
from eulerdb.store.embedded.binaries import find_newest_program
from eulerdb.store.session import Session
from eulerdb.store.statements import Statement, compile_once
lazy from eulerdb.store import schema
lazy from eulerdb.store.expressions import bind

_PORTABLE_OPTIONS = ["--schema=eulerdb", "--no-owner", "--no-privileges", "--no-tablespaces"]
_COPY_BUFFER_BYTES = 2**20
_SET_IF_KNOWN = Statement(
    "SELECT FROM pg_settings, set_config(name, :value, true) WHERE name = :name::text"
)


def write_backup(connector: Connector, path: str) -> None:
    _require_own_transaction(connector, "backup")
    with connector.open_session() as session:
        row_security.require_disabled(session)
        if not session.driver.is_direct():
            raise InputError(
                "backup needs a direct connection to PostgreSQL: pg_dump changes session "
                "settings, which a pooler such as pgbouncer would pass on to other clients"
            )
        parameters = clients.get_parameters(session)
        server_major = session.driver.server_version // 10000
    program = clients.find_program("pg_dump", parameters, server_major)
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)):
            try:
                options = [
                    *_PORTABLE_OPTIONS,
                    "--format=custom",
                    "--compress=1",
                    "--encoding=UTF8",
                    f"--file={os.path.abspath(path)}",
                ]
                clients.run_program(program, parameters, options)
            except BaseException:
                os.unlink(path)
                raise
    except OSError as error:
        raise Error(f"{path}: {error.strerror}") from error


def restore_backup(connector: Connector, path: str) -> None:
    """Replace the schema's objects with those of the archive at `path`, in one transaction."""
    _require_own_transaction(connector, "restore")
    with connector.open_session() as session:
        _require_no_collections(session)
    program = find_newest_program("pg_restore")  # it reads the archives of all older versions
    try:
        with open(path, "rb", buffering=0) as file:
            listing = subprocess.run([program, "--list"], stdin=file, capture_output=True)
            if b" TABLE DATA eulerdb alembic_version " not in listing.stdout:
                reason = listing.stderr.decode(errors="replace").strip().partition("\n")[0]
                raise Error(f"{path}: {reason or 'not a backup of eulerdb'}")
            file.seek(0)
            _restore_archive(connector, program, file)
    except OSError as error:
        raise Error(f"{path}: {error.strerror}") from error


def _require_own_transaction(connector: Connector, operation: str) -> None:
    if connector.is_caller_connection:
        raise InputError(
            f"{operation} cannot join your transaction: connect by URL, directory or Engine"
        )


def _require_no_collections(session: Session) -> None:
    if names := catalog.list_collections(session):
        raise Error(
            f"the database has the collection {names[0]!r}: restore into one without "
            "collections, such as a new directory"
        )


@compile_once
def _select_verdicts_json() -> sa.Executable:
    return sa.select(sa.cast(sa.func.json_agg(schema.verdicts.table_valued()), sa.Text))


@compile_once
def _insert_verdicts_json() -> sa.Executable:
    names = schema.verdicts.c.keys()
    rows = sa.func.json_populate_recordset(
        sa.literal_column(f"NULL::{schema.verdicts.fullname}"),
        sa.cast(bind("rows", sa.Text), postgresql.JSON),
    ).table_valued(*names)
    insert = postgresql.insert(schema.verdicts).from_select(names, sa.select(rows))
    return insert.on_conflict_do_nothing()


def _restore_archive(connector: Connector, program: str, archive: IO[bytes]) -> None:
    with migrate.begin_schema_change(connector) as connection:
        session = Session(create_driver(connection))
        session.execute_sql("LOCK TABLE eulerdb.collections, eulerdb.verdicts")
        _require_no_collections(session)
        target_privileges = privileges.read_privileges(session)
        ((target_verdicts,),) = session.execute(_select_verdicts_json())
        _drop_objects(session)
        _load_archive(session, program, archive)
        row_security.require_disabled(session)
        migrate.require_known_revision(migrate.read_revision(session))
        migrate.run_migrations(connection)
        session.execute(_insert_verdicts_json(), rows=target_verdicts)
        session.execute_sql("ANALYZE eulerdb.items, eulerdb.contents, eulerdb.feature_values")
        privileges.replace_privileges(session, target_privileges)


def _drop_objects(session: Session) -> None:
    """Without CASCADE, which would also drop a user's view or foreign key."""
    for kind, names in (
        ("VIEW", schema.VIEW_NAMES),
        ("TABLE", schema.TABLE_NAMES),
        ("SEQUENCE", schema.SEQUENCE_NAMES),
        ("FUNCTION", schema.FUNCTION_NAMES),
    ):
        session.execute_sql(
            f"DROP {kind} IF EXISTS {', '.join(f'eulerdb.{name}' for name in names)}"
        )


def _load_archive(session: Session, program: str, archive: IO[bytes]) -> None:
    """Have pg_restore convert `archive` to SQL, and run that in the transaction of `session`."""
    command = [program, *_PORTABLE_OPTIONS, "--no-table-access-method", "--file=-"]
    with (
        tempfile.TemporaryFile() as stderr,
        subprocess.Popen(
            command, _COPY_BUFFER_BYTES, stdin=archive, stdout=subprocess.PIPE, stderr=stderr
        ) as process,
    ):
        assert process.stdout is not None
        try:
            _apply_preamble(session, process.stdout)
            _run_script(session, process.stdout)
        except EOFError:
            if not process.wait():
                raise ServerError("pg_restore's output ends inside a table's data") from None
        if process.wait():
            stderr.seek(0)
            raise clients.build_error(program, stderr.read())
    session.execute_sql("SET LOCAL client_encoding = 'UTF8'")


def _apply_preamble(session: Session, lines: Iterator[bytes]) -> None:
    """Apply the script's settings to this transaction only, which is safe through a pooler.

    Settings that the server lacks are skipped: a newer pg_restore sets `transaction_timeout`.
    """
    session.execute_sql("SET LOCAL search_path = ''")
    for line in lines:
        if line.startswith((b"-- Name: ", b"-- Data for Name: ")):
            return
        if setting := re.fullmatch(rb"SET (\w+) = '?([\w-]*)'?;\s*", line):
            session.execute(_SET_IF_KNOWN, name=setting[1].decode(), value=setting[2].decode())


def _run_script(session: Session, lines: Iterator[bytes]) -> None:
    """Run SQL with inline COPY data, as psql would."""
    statements = bytearray()
    for line in lines:
        if re.fullmatch(rb"COPY eulerdb\..* FROM stdin;\s*", line):
            session.driver.execute_script(bytes(statements))
            statements.clear()
            session.driver.copy_bytes(line, _read_copy_data(lines))
        elif not line.startswith(b"\\unrestrict "):
            statements += line
    session.driver.execute_script(bytes(statements))


def _read_copy_data(lines: Iterator[bytes]) -> Iterator[bytearray]:
    chunk = bytearray()
    for line in lines:
        if line in (b"\\.\n", b"\\.\r\n"):
            yield chunk
            return
        chunk += line
        if len(chunk) >= _COPY_BUFFER_BYTES:
            yield chunk
            chunk = bytearray()
    raise EOFError
