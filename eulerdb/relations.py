"""The one scale on which two images relate."""

from typing import Literal, get_args

type Relation = Literal["identical", "equivalent", "copy", "variant", "similar"]

RELATIONS: tuple[Relation, ...] = get_args(Relation.__value__)  # from strongest to weakest


def is_at_least(relation: Relation, minimum: Relation) -> bool:
    return RELATIONS.index(relation) <= RELATIONS.index(minimum)
