"""The Duplicates page: its groups, the pairs that both stay, the marks, and the comparison."""

from contextlib import suppress
from functools import partial
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse

from eulerdb import Collection, Group, InputError, Mark, Member, NotFoundError, Preview
from eulerdb.reports.summaries import summarize_groups
from eulerdb.web import comparison
from eulerdb.web.grouping import GroupingStatus
from eulerdb.web.parameters import (
    GroupRelation,
    PageNumber,
    StoredKey,
    Upload,
    build_url,
    get_raw_parameter,
    parse_query,
)
from eulerdb.web.rendering import paginate, render_page
from eulerdb.web.state import State

_ENTRIES_PER_PAGE = 20
_MEMBERS_PER_PAGE = 60

router = APIRouter(include_in_schema=False)


class _View:
    """The parameters of every view. `token` is that of the content that the browser shows."""

    def __init__(
        self,
        state: State,
        relation: GroupRelation = "equivalent",
        page: PageNumber = 1,
        token: str = "",
    ) -> None:
        self.state, self.relation, self.page, self._token = state, relation, page, token

    def build_url(self, path: str, **values: object) -> str:
        return build_url(path, relation=self.relation, **values)

    def render_page(
        self, template: str, status: GroupingStatus, status_code: int = 200, **values: Any
    ) -> Response:
        return render_page(
            template,
            self.state,
            status_code,
            section="duplicates",
            status=status,
            relation=self.relation,
            view_url=self.build_url,
            **values,
        )

    def render_without_list(self, status: GroupingStatus) -> Response | None:
        """Return 204 if the browser's content is current, or the progress; otherwise None."""
        if not status.token:
            return self.render_page("progress", status)
        return Response(status_code=204) if self._token == status.token else None


View = Annotated[_View, Depends()]


def _list_marks(collection: Collection) -> list[Mark]:
    with suppress(NotFoundError):
        return collection.list_marks()
    return []


def _fetch_previews(collection: Collection, keys: list[str]) -> dict[str, Preview]:
    return collection.previews(keys) if keys else {}  # the collection may not exist


def _rank_members(group: Group) -> list[Member]:
    return sorted(group.members, key=lambda member: member.rank)


@router.get("/duplicates")
def show_groups(view: View, mark: str = "", group: int = 0) -> Response:
    """With `group`, the pages are those of that group's members."""
    collection, status = view.state.collection, view.state.grouping.fetch_status(view.relation)
    if response := view.render_without_list(status):
        return response
    groups = status.groups
    assert groups is not None
    if 1 <= group <= len(groups):
        keeper, *others = _rank_members(groups[group - 1])
        members, pagination = paginate(others, view.page, _MEMBERS_PER_PAGE - 1)
        entries = [(group, groups[group - 1], [keeper, *members])]
    else:
        page_groups, pagination = paginate(groups, view.page, _ENTRIES_PER_PAGE)
        entries = [
            (number, page_group, _rank_members(page_group)[:_MEMBERS_PER_PAGE])
            for number, page_group in enumerate(page_groups, pagination["offset"] + 1)
        ]
    keys = [member.key for *_, members in entries for member in members]
    return view.render_page(
        "duplicates",
        status,
        entries=entries,
        summary=summarize_groups(groups),
        previews={collection.name: _fetch_previews(collection, keys)},
        new_mark=mark and next((each for each in _list_marks(collection) if each.id == mark), None),
        page_url=partial(view.build_url, "duplicates", group=group or None),
        group_number=group or None,
        **pagination,
    )


@router.post("/duplicates")
def refresh_groups(view: View) -> Response:
    view.state.grouping.fetch_status(view.relation, refresh=True)
    return RedirectResponse(view.build_url("duplicates"), 303)


@router.get("/retained")
def show_retained_pairs(view: View) -> Response:
    status = view.state.grouping.fetch_status(view.relation)
    if response := view.render_without_list(status):
        return response
    assert status.groups is not None
    pairs, pagination = paginate(status.groups.retained_pairs, view.page, _ENTRIES_PER_PAGE)
    keys = [key for pair in pairs for key in (pair.key, pair.other_key)]
    return view.render_page(
        "retained",
        status,
        pairs=pairs,
        previews=_fetch_previews(view.state.collection, keys),
        page_url=partial(view.build_url, "retained"),
        **pagination,
    )


@router.get("/compare")
def show_comparison(request: Request, view: View, key: StoredKey, other: str) -> Response:
    status = view.state.grouping.fetch_status(view.relation)
    if response := view.render_without_list(status):
        return response
    assert status.groups is not None
    other_key = get_raw_parameter(request, "other") or other
    pair = comparison.build_pair(view.state.collection, status.groups, key, other_key)
    return view.render_page("compare", status, 200 if pair else 404, pair=pair)


@router.get("/marks")
def show_marks(view: View) -> Response:
    collection = view.state.collection
    status = GroupingStatus(None, "absent")
    with suppress(NotFoundError):
        status = GroupingStatus(None, collection.fetch_change_token())
    if response := view.render_without_list(status):
        return response
    marks, pagination = paginate(_list_marks(collection), view.page, _ENTRIES_PER_PAGE)
    keys = [key for mark in marks for key in (mark.key, *mark.others[:1])]
    return view.render_page(
        "marks",
        status,
        marks=marks,
        previews=_fetch_previews(collection, keys),
        page_url=partial(view.build_url, "marks"),
        **pagination,
    )


@router.post("/not-duplicate")
def mark_not_duplicate(view: View, body: Upload, group: int = 0) -> Response:
    """The form names every key, so that a repeated request repeats the same mark.

    Its values are percent-encoded once more, because a browser alters line ends and surrogates.
    """
    fields = parse_query(body)
    keys, others = (
        [unquote(value, errors="surrogateescape") for value in fields.get(name, [])]
        for name in ("key", "other")
    )
    if len(keys) != 1 or not others:
        raise InputError("the form must have one key and at least one other")
    view.state.collection.not_duplicate(keys[0], others)
    mark_ids = (
        mark.id
        for mark in view.state.collection.list_marks()
        if mark.key == keys[0] and {mark.key, *mark.others} == {*keys, *others}
    )
    url = view.build_url(
        "duplicates", group=group or None, page=view.page, mark=next(mark_ids, None)
    )
    return RedirectResponse(url, 303)


@router.post("/undo-mark")
def undo_mark(view: View, mark: str, from_list: bool = False, group: int = 0) -> Response:
    view.state.collection.undo_mark(mark)
    path = "marks" if from_list else "duplicates"
    return RedirectResponse(view.build_url(path, group=group or None, page=view.page), 303)
