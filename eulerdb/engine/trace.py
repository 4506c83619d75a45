"""What one search read."""

from dataclasses import dataclass, field

from eulerdb.store.session import Usage


@dataclass
class ReadTrace(Usage):
    """Of the leaves' `pages`, the cache held all but `pages_fetched`."""

    plans: dict[str, str] = field(default_factory=dict)  # by feature
    clusters_by_feature: dict[str, list[int]] = field(default_factory=dict)
    pages: int = 0
    pages_fetched: int = 0
    rows: int = 0
