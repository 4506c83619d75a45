"""The Core expression for the shape of a filter. String arguments are names of parameters."""

import operator
from collections.abc import Callable

import sqlalchemy as sa
from sqlalchemy import func

from eulerdb.store.expressions import FULL_KEY, Expression, bind, bind_json, render_sql, to_array
from eulerdb.store.filters import Shape
from eulerdb.store.schema import items

_COMPARISONS: dict[str, Callable[[Expression, Expression], Expression]] = {
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
    "$prefix": func.starts_with,
}
# SQLAlchemy's compiler uses several stack frames a level, so deeper levels are rendered separately.
_MAX_COMPILED_DEPTH = 16
# Unqualified, so that a subquery which refers to it gets no FROM clause.
_METADATA: Expression = sa.column(items.c.metadata.name)


def build_condition(shape: Shape, depth: int = 0) -> Expression:
    """Return a condition on `items` that is true for matching rows, and else false or NULL."""
    kind, *arguments = shape
    if kind in _PREDICATE_BUILDERS:
        return _PREDICATE_BUILDERS[kind](*arguments)
    if depth == _MAX_COMPILED_DEPTH:
        return sa.literal_column(f"({render_sql(build_condition(shape))})")
    children = [build_condition(child, depth + 1) for child in arguments]
    if kind == "$not":  # a predicate on a missing field is NULL, which NOT would leave NULL
        return sa.Grouping(children[0]).is_not(sa.true())
    return sa.and_(sa.true(), *children) if kind == "$and" else sa.or_(sa.false(), *children)


def render_condition(shape: Shape) -> str:
    """Return `build_condition(shape)` as text, for a raw statement that selects from `items`."""
    return f"({render_sql(build_condition(shape))})"


def _get_field(field: str, operator: str = "->") -> Expression:
    return sa.Grouping(_METADATA.op(operator)(bind(field, sa.Text)))


def _select_elements(array: Expression) -> sa.Select[object]:
    return sa.select(func.jsonb_array_elements(array))


def _build_contains(document: str) -> Expression:
    return _METADATA.bool_op("@>")(bind_json(document))


def _build_contains_any(documents: str) -> Expression:
    return _METADATA.bool_op("@>")(sa.any_(to_array(_select_elements(bind_json(documents)))))


def _build_has_element(document: str, field: str, element: str) -> Expression:
    """`@>` uses the GIN index, but also matches part of an object or array, so recheck."""
    array = _get_field(field)
    is_element = bind_json(element).in_(_select_elements(array))
    return _build_contains(document) & sa.case((func.jsonb_typeof(array) == "array", is_element))


def _build_field_in(field: str, values: str) -> Expression:
    return func.coalesce(_get_field(field), "null").in_(_select_elements(bind_json(values)))


def _build_compare_string(operator: str, field: str, value: str) -> Expression:
    comparison = _COMPARISONS[operator](_get_field(field, "->>").collate("C"), bind(value, sa.Text))
    return comparison & (func.jsonb_typeof(_get_field(field)) == "string")


def _build_compare_number(operator: str, field: str, value: str) -> Expression:
    comparison = _COMPARISONS[operator](_get_field(field), bind_json(value))
    return comparison & (func.jsonb_typeof(_get_field(field)) == "number")


def _build_key_in(keys: str) -> Expression:
    elements = sa.select(func.jsonb_array_elements_text(bind_json(keys)))
    return items.c.key == sa.any_(to_array(elements))


def _build_key_prefix(indexed_prefix: str, prefix: str) -> Expression:
    return sa.and_(
        func.starts_with(items.c.key, bind(indexed_prefix, sa.Text)),
        func.starts_with(FULL_KEY, bind(prefix, sa.Text)),
    )


def _build_compare_key(operator: str, value: str, is_long: bool) -> Expression:
    return _COMPARISONS[operator](FULL_KEY if is_long else items.c.key, bind(value, sa.Text))


_PREDICATE_BUILDERS: dict[str, Callable[..., Expression]] = {
    "contains": _build_contains,
    "contains_any": _build_contains_any,
    "has_element": _build_has_element,
    "field_in": _build_field_in,
    "compare_string": _build_compare_string,
    "compare_number": _build_compare_number,
    "key_in": _build_key_in,
    "key_prefix": _build_key_prefix,
    "compare_key": _build_compare_key,
}
