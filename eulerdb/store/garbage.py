"""Deleting the contents that no item refers to, and second copies of the same bytes."""

lazy import sqlalchemy as sa

from eulerdb.store.session import Session
from eulerdb.store.statements import Statement, compile_once
lazy from eulerdb.store.expressions import bind_array, match_any
lazy from eulerdb.store.schema import content_checks, contents, items

# These two are raw, since an ingest of unchanged files executes them.
_LOCK_COLLECTOR = Statement("SELECT pg_advisory_xact_lock('eulerdb.contents'::regclass::int4, 0)")
# An older snapshot could miss an item that has come to share the content.
_LOCK_QUEUED_CHECKS = Statement(
    """SELECT id, digest FROM eulerdb.content_checks
    WHERE current_setting('transaction_isolation') = 'read committed' FOR UPDATE SKIP LOCKED"""
)


@compile_once
def _insert_checks() -> sa.Executable:
    digests = sa.select(sa.func.unnest(bind_array("digests", sa.LargeBinary)))
    return sa.insert(content_checks).from_select(["digest"], digests)


def queue_checks(session: Session, digests: list[bytes]) -> None:
    """Have a later `collect_garbage` examine the contents with these digests."""
    if digests:
        session.execute(_insert_checks(), digests=digests)


def collect_garbage_exclusively(session: Session) -> None:
    """Two concurrent collectors can each skip the other's rows. Call this with no lock held."""
    with session.transaction():
        session.execute(_LOCK_COLLECTOR)
        collect_garbage(session)


@compile_once
def _lock_contents() -> sa.Executable:
    query = sa.select(contents.c.id).where(match_any(contents.c.digest, "digests"))
    return query.with_for_update(skip_locked=True)


@compile_once
def _select_copies() -> sa.Executable:
    """For each digest: its rows, of which the first is to be kept, and whether an item has it."""
    ids = sa.func.array_agg(contents.c.id).aggregate_order_by(
        contents.c.original.is_(None), contents.c.id
    )
    is_referenced = sa.select(sa.true()).where(items.c.digest == contents.c.digest).limit(1)
    return (
        sa.select(contents.c.digest, ids, is_referenced.scalar_subquery())
        .where(match_any(contents.c.digest, "digests"))
        .group_by(contents.c.digest)
    )


@compile_once
def _delete_contents_and_checks() -> sa.Executable:
    deleted = sa.delete(contents).where(match_any(contents.c.id, "content_ids")).cte("deleted")
    checks = sa.delete(content_checks).where(match_any(content_checks.c.id, "check_ids"))
    return checks.add_cte(deleted)


def collect_garbage(session: Session) -> None:
    """Process the queued checks. Rows that another transaction has locked stay in the queue."""
    checks = session.execute(_LOCK_QUEUED_CHECKS)
    if not checks:
        return
    digests = list({digest for _, digest in checks})
    locked_ids = {id_ for (id_,) in session.execute(_lock_contents(), digests=digests)}
    # A new statement sees every item whose writer held one of these rows before it was locked.
    garbage_ids, skipped_digests = [], set()
    for digest, ids, is_referenced in session.execute(_select_copies(), digests=digests):
        if locked_ids.issuperset(ids):
            garbage_ids += ids[1:] if is_referenced else ids
        else:
            skipped_digests.add(digest)
    session.execute(
        _delete_contents_and_checks(),
        content_ids=garbage_ids,
        check_ids=[id_ for id_, digest in checks if digest not in skipped_digests],
    )
