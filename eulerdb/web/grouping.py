"""Finding duplicates in background threads, for the page and the API."""

import threading
from typing import NamedTuple

from eulerdb import Collection, Groups, NotFoundError

_WAIT_SECONDS = 1.5


class GroupingStatus(NamedTuple):
    """`token` identifies the inputs of `groups`. While a job runs, both are unset."""

    groups: Groups | None
    token: str = ""
    progress: tuple[int, int] = (0, 0)


class _CancelledError(Exception):
    pass


class _Job:
    """One call of `duplicates`. `token` is fetched before the call, so it reveals any change."""

    def __init__(
        self, collection: Collection, relation: str, token: str, previous: _Job | None
    ) -> None:
        self.token, self.progress = token, (0, 0)
        self.result: Groups | Exception = Groups()
        self.finished, self._cancelled = threading.Event(), threading.Event()
        if previous:
            previous._cancelled.set()
        arguments = [collection, relation, previous and previous.finished]
        threading.Thread(target=self._find_groups, args=arguments, daemon=True).start()

    def _find_groups(
        self, collection: Collection, relation: str, previous_finished: threading.Event | None
    ) -> None:
        try:
            if previous_finished:
                previous_finished.wait()
            self._set_progress(0, 0)
            self.result = collection.duplicates(relation=relation, progress=self._set_progress)
        except Exception as error:  # raised again in the request's thread
            self.result = error
        finally:
            self.finished.set()

    def _set_progress(self, done: int, total: int) -> None:
        if self._cancelled.is_set():
            raise _CancelledError
        self.progress = (done, total)


class Grouping:
    """Caches the groups of each relation while the collection's change token stays the same."""

    def __init__(self, collection: Collection) -> None:
        self._collection, self._lock = collection, threading.Lock()
        self._jobs: dict[str, _Job] = {}

    def fetch_status(self, relation: str, refresh: bool = False) -> GroupingStatus:
        """Return the current groups, or the progress if they take more than `_WAIT_SECONDS`."""
        try:
            job, is_cached = self._get_or_start_job(relation, refresh)
            if not is_cached and not (
                job.finished.wait(_WAIT_SECONDS)
                and job.token == self._collection.fetch_change_token()
            ):
                return GroupingStatus(None, progress=job.progress)
        except NotFoundError:
            return GroupingStatus(Groups(), "absent")
        if isinstance(job.result, Groups):
            return GroupingStatus(job.result, job.token)
        job.token = ""  # the next request retries
        if isinstance(job.result, _CancelledError):
            return GroupingStatus(None)
        raise job.result

    def _get_or_start_job(self, relation: str, refresh: bool) -> tuple[_Job, bool]:
        """Return the job for the current token, and whether it had finished before the check."""
        with self._lock:
            job = self._jobs.get(relation)
            is_finished = job is not None and job.finished.is_set()
            token = self._collection.fetch_change_token()
            if job is None or job.token != token or (refresh and is_finished):
                job = self._jobs[relation] = _Job(self._collection, relation, token, job)
                is_finished = False
            return job, is_finished
