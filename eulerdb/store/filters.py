"""Validating `where`, and separating its shape from its values.

Users' text, field names included, is only ever a parameter. `conditions` turns a shape into SQL,
so filters that differ only in their values share one compiled statement.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from eulerdb.errors import InputError
from eulerdb.store import text

type Where = Mapping[str, Any]
# A node's kind, then its children, or else the arguments of its builder in `conditions`.
type Shape = tuple[Any, ...]

KEY_FIELD = "$key"
MATCH_ALL: Shape = ("$and",)
MAX_DEPTH = 64
MAX_PARAMETERS = 60_000  # the wire protocol allows 65,535 in a statement
_MAX_INDEXED_VALUES = 100  # a longer $in is faster as a hash lookup than as GIN index scans
_NEGATIONS = {"$ne": "$eq", "$nin": "$in"}
_OPERATORS = (
    "$eq",
    "$in",
    *_NEGATIONS,
    "$gt",
    "$gte",
    "$lt",
    "$lte",
    "$prefix",
    "$contains",
    "$not",
)
_LIST_TYPES = (list, tuple, set, frozenset, range, np.ndarray)


class Filter:
    """A parsed `where`. `parameters` holds UTF-8 text, by the names that `shape` refers to."""

    def __init__(self, where: Where) -> None:
        self.parameters: dict[str, bytes] = {}
        self.shape = self._parse_where(where, 0)

    def _parse_where(self, where: Where, depth: int) -> Shape:
        if not isinstance(where, Mapping):
            raise InputError(f"where must be a dict such as {{'shop': 'north'}}, not {where!r}")
        _check_depth(depth)
        return _join_all([self._parse_clause(name, value, depth) for name, value in where.items()])

    def _parse_clause(self, name: str, operand: Any, depth: int) -> Shape:
        if not isinstance(name, str):
            raise InputError(f"a field name in where must be a string, not {name!r}")
        if name == "$not":
            return ("$not", self._parse_where(operand, depth + 1))
        if name in ("$and", "$or"):
            if not isinstance(operand, list | tuple):
                raise InputError(f"{name} takes a list of filters, not {operand!r}")
            return (name, *[self._parse_where(branch, depth + 1) for branch in operand])
        if name.startswith("$") and name != KEY_FIELD:
            raise InputError(
                f"unknown name {name!r} in where: expected a field, $key, $and, $or or $not"
            )
        return self._parse_field(name, operand, depth)

    def _parse_field(self, field: str, operators: Any, depth: int) -> Shape:
        _check_depth(depth)
        if not isinstance(operators, Mapping):
            operators = {"$in" if isinstance(operators, _LIST_TYPES) else "$eq": operators}
        if not operators:
            raise InputError(f"the filter on {field!r} has no operator")
        return _join_all(
            [
                ("$not", self._parse_field(field, operand, depth + 1))
                if operator == "$not"
                else self._parse_predicate(field, operator, operand)
                for operator, operand in operators.items()
            ]
        )

    def _parse_predicate(self, field: str, operator: str, value: Any) -> Shape:
        if operator not in _OPERATORS:
            raise InputError(f"unknown operator {operator!r}: choose from {', '.join(_OPERATORS)}")
        if operator in _NEGATIONS:
            return ("$not", self._parse_predicate(field, _NEGATIONS[operator], value))
        if operator == "$in" and not isinstance(value, _LIST_TYPES):
            raise InputError(f"$in and $nin take a list, not {value!r}")
        if operator in ("$eq", "$in"):
            values = [value] if operator == "$eq" else list(value)
            if field == KEY_FIELD:
                keys = text.encode_keys(text.normalize_keys(values))[0]
                return ("key_in", self._add_parameter(json.dumps(keys, ensure_ascii=False)))
            return self._parse_membership(field, values)
        if field == KEY_FIELD:
            return self._parse_key_comparison(operator, value)
        if operator == "$contains":
            document = self._add_json({field: [value]})
            if isinstance(value, str | int | float):
                return ("contains", document)
            return ("has_element", document, self._add_text(field), self._add_json(value))
        return self._parse_comparison(field, operator, text.from_json(text.to_json(value)))

    def _parse_membership(self, field: str, values: list[Any]) -> Shape:
        are_scalars = all(isinstance(value, str | int | float | np.generic) for value in values)
        if are_scalars and len(values) == 1:
            return ("contains", self._add_json({field: values[0]}))
        if are_scalars and len(values) <= _MAX_INDEXED_VALUES:
            return ("contains_any", self._add_json([{field: value} for value in values]))
        return ("field_in", self._add_text(field), self._add_json(values))

    def _parse_key_comparison(self, operator: str, value: Any) -> Shape:
        if not isinstance(value, str) or operator == "$contains":
            raise InputError(f"keys are text, and cannot be tested by {operator} {value!r}")
        escaped = text.escape_text(value)
        if operator == "$prefix":
            indexed_prefix = self._add_parameter(escaped[: text.LONG_KEY_PREFIX_LENGTH])
            return ("key_prefix", indexed_prefix, self._add_parameter(escaped))
        is_long = len(escaped) >= text.LONG_KEY_PREFIX_LENGTH
        return ("compare_key", operator, self._add_parameter(escaped), is_long)

    def _parse_comparison(self, field: str, operator: str, value: Any) -> Shape:
        if isinstance(value, str):
            return ("compare_string", operator, self._add_text(field), self._add_text(value))
        if isinstance(value, bool) or not isinstance(value, int | float) or operator == "$prefix":
            raise InputError(f"{operator} cannot compare with {value!r}")
        return ("compare_number", operator, self._add_text(field), self._add_json(value))

    def _add_parameter(self, value: str) -> str:
        """Return the name of a new parameter."""
        if len(self.parameters) == MAX_PARAMETERS:
            raise InputError(
                f"where needs more than {MAX_PARAMETERS} SQL parameters: use $in for many values"
            )
        name = f"filter_{len(self.parameters)}"
        self.parameters[name] = value.encode()
        return name

    def _add_text(self, value: str) -> str:
        return self._add_parameter(text.escape_text(value))

    def _add_json(self, value: Any) -> str:
        return self._add_parameter(text.to_json(value))


def _join_all(shapes: list[Shape]) -> Shape:
    return shapes[0] if len(shapes) == 1 else ("$and", *shapes)


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"where nests $and, $or and $not more than {MAX_DEPTH} levels deep")


def compile_filter(where: Where | None) -> Filter | None:
    return None if where is None or where == {} else Filter(where)


def split_filter(where: Filter | None) -> tuple[Shape, dict[str, bytes]]:
    """Return the shape and the parameters. None matches every item."""
    return (MATCH_ALL, {}) if where is None else (where.shape, where.parameters)
