"""Rendering Core expressions as SQL, and the expressions that many statements share."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.dialects.postgresql.base import PGCompiler, PGDialect

from eulerdb.store.schema import items

type Expression = sa.ColumnElement[Any]


class _Compiler(PGCompiler):
    def visit_bindparam(self, bindparam: Any, *args: Any, **options: Any) -> str:
        """Render a constant inline, where the planner sees it, and a parameter as `:name`."""
        if bindparam.required:
            return f":{bindparam.key}"
        return str(self.render_literal_bindparam(bindparam))  # type: ignore[no-untyped-call]


class _Dialect(PGDialect):
    statement_compiler = _Compiler


_DIALECT = _Dialect(paramstyle="named")  # type: ignore[no-untyped-call]


def render_sql(expression: Any) -> str:
    if isinstance(expression, sa.Insert):
        expression = expression.inline()  # or SQLAlchemy adds RETURNING for the primary key
    return str(expression.compile(dialect=_DIALECT))


def bind(name: str, type_: Any) -> Expression:
    """Return the parameter `name`. Its cast tells the server how to read a binary value."""
    return sa.cast(sa.bindparam(name), type_)


def bind_id(name: str) -> Expression:
    return bind(name, sa.BigInteger)


def bind_json(name: str) -> Expression:
    """Return a parameter whose value is JSON text, as jsonb."""
    return sa.cast(bind(name, sa.Text), JSONB)


def bind_array(name: str, element_type: Any) -> Expression:
    return bind(name, sa.ARRAY(element_type))


def bind_columns(table: sa.Table, *names: str) -> dict[str, Expression]:
    """Return a parameter with the name and type of each of these columns."""
    return {name: bind(name, _get_type(table.c[name])) for name in names}


def match_any(column: Expression, name: str) -> Expression:
    """Return `column = ANY(:name)`, which is one statement for arrays of every length."""
    return column == sa.any_(bind_array(name, _get_type(column)))


def match_feature(table: sa.FromClause) -> Expression:
    return table.c.feature_id == bind_id("feature_id")


def unnest_arrays(**element_types: Any) -> sa.TableValuedAlias:
    """Return the rows of these array parameters. Each column has its parameter's name."""
    arrays = (bind_array(name, type_) for name, type_ in element_types.items())
    return sa.func.unnest(*arrays).table_valued(*element_types).render_derived("input")


def unnest_columns(table: sa.Table, *names: str) -> sa.TableValuedAlias:
    """`unnest_arrays` with the names and types of these columns."""
    return unnest_arrays(**{name: _get_type(table.c[name]) for name in names})


def to_array(query: sa.Select[*tuple[Any, ...]]) -> Expression:
    """Return `ARRAY(query)`. The server evaluates it once, before an index scan that uses it."""
    return sa.func.array(query.scalar_subquery())


def disable_index(column: Expression) -> Expression:
    """Return `column + 0`, for which the planner cannot choose an index on `column`."""
    return column + 0


def pack_ids(column: Expression) -> Expression:
    """Aggregate `column` into one bytea, which `binary.decode_ints` reads."""
    return sa.func.string_agg(sa.func.int8send(column), "")


def _get_type(column: Expression) -> Any:
    """Return the type of `column` without its collation. JSON is sent as text."""
    return sa.Text if isinstance(column.type, sa.Text | JSONB) else column.type


FULL_KEY = sa.func.coalesce(items.c.long_key, items.c.key)
DECODER_VERSION = sa.func.coalesce(items.c.decoder_version, 1)
IN_COLLECTION = items.c.collection_id == bind_id("collection_id")
# For statements that must use the index on `digest`, not the one on (collection_id, key).
IN_COLLECTION_UNINDEXED = disable_index(items.c.collection_id) == bind_id("collection_id")
