"""The validated options that every search takes."""

from collections.abc import Sequence
from typing import cast

from eulerdb.errors import InputError
from eulerdb.store.filters import Where, compile_filter

PLANS = ("auto", "tree", "cluster", "scan", "filter")
FeatureNames = str | Sequence[str] | None


class SearchOptions:
    """`feature` is the first requested feature, and `feature_list` all, if they are a list."""

    def __init__(self, feature: FeatureNames, plan: str | None, where: Where | None) -> None:
        self.feature_list = list(feature) if isinstance(feature, (list, tuple)) else []
        self.feature = cast("str | None", self.feature_list[0] if self.feature_list else feature)
        self.plan, self.where = plan or "auto", compile_filter(where)
        if self.plan not in PLANS:
            raise InputError(f"unknown plan {plan!r}: choose from {', '.join(PLANS)}")
        if self.plan == "filter" and self.where is None:
            raise InputError("plan='filter' needs a where")
