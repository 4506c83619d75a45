"""The state that the pages and the API share."""

from typing import Annotated

from fastapi import Depends, Request

from eulerdb import Collection, Explanation
from eulerdb.web.grouping import Grouping
from eulerdb.web.parameters import parse_json_object


class AppState:
    def __init__(self, collection: Collection) -> None:
        self.collection, self.grouping = collection, Grouping(collection)
        self.last_search = Explanation()

    def search(
        self, query: bytes | None, key: str | None, k: int, feature: str, where: str
    ) -> Explanation:
        """A query is always bytes, never text, which would be read as a path."""
        options = {
            "key": key,
            "feature": feature or None,
            "where": parse_json_object("where", where),
        }
        self.last_search = explanation = self.collection.explain(query, k, **options)
        return explanation


async def _get_state(request: Request) -> AppState:
    state: AppState = request.app.state.shared
    return state


State = Annotated[AppState, Depends(_get_state)]
