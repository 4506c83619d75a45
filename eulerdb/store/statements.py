"""Statements with named parameters, from a SQLAlchemy Core expression or from raw SQL.

    @compile_once
    def _select_keys() -> sa.Executable:
        return sa.select(items.c.key).where(match_any(items.c.id, "ids"))

    rows = session.execute(_select_keys(), ids=[1, 2])

Importing SQLAlchemy takes a quarter of a command's start-up time, so modules import it, `schema`
and `expressions` lazily, and use them only inside such functions. The statements of
`connect`, of a search without `where` and of an ingest of unchanged files are raw for that reason.
"""

import functools
import re
from collections.abc import Callable, Mapping
from typing import cast

lazy import sqlalchemy as sa

lazy from eulerdb.store.expressions import render_sql

MAX_CACHED_VARIANTS = 256
_LITERAL_OR_PLACEHOLDER = re.compile(r"'[^']*'|::|:([a-z_]\w*)")


class Statement:
    """`sql` has PostgreSQL's placeholders `$1`, `$2`, ..., in the order of `parameter_names`."""

    __slots__ = ("parameter_names", "sql")

    def __init__(self, named_sql: str) -> None:
        """`named_sql` has placeholders of the form `:name`, and never contains users' text."""
        numbers: dict[str, int] = {}

        def number_placeholder(match: re.Match[str]) -> str:
            return f"${numbers.setdefault(match[1], len(numbers) + 1)}" if match[1] else match[0]

        self.sql = _LITERAL_OR_PLACEHOLDER.sub(number_placeholder, named_sql)
        self.parameter_names = tuple(numbers)

    def get_values[Value](self, parameters: Mapping[str, Value]) -> list[Value]:
        return [parameters[name] for name in self.parameter_names]


def compile_once[**Variant](
    build_expression: Callable[Variant, sa.Executable],
) -> Callable[Variant, Statement]:
    """Decorate a function that builds a Core statement, to compile it once for each variant.

    The function's arguments select the variant, and must be hashable. Values are parameters.
    """

    @functools.lru_cache(MAX_CACHED_VARIANTS)
    def compile_statement(*args: Variant.args, **kwargs: Variant.kwargs) -> Statement:
        return Statement(render_sql(build_expression(*args, **kwargs)))

    return cast(Callable[Variant, Statement], compile_statement)
