"""Every error that eulerdb raises."""


class Error(Exception):
    """The base class of every eulerdb error.

    Example:
        >>> try:
        ...     photos.search("query.jpg")
        ... except eulerdb.Error as error:
        ...     print(error)
    """


class InputError(Error, ValueError):
    """An argument is invalid. Nothing was written.

    Example:
        >>> try:
        ...     photos.search("query.jpg", k=0)
        ... except eulerdb.InputError as error:
        ...     print(error)
    """


class ImageError(InputError):
    """A file or value cannot be read as an image.

    Example:
        >>> try:
        ...     photos.add(b"not an image")
        ... except eulerdb.ImageError as error:
        ...     print(error)
    """


class NotFoundError(Error, LookupError):
    """A collection, a key or an original does not exist.

    Example:
        >>> try:
        ...     photos.get("absent")
        ... except eulerdb.NotFoundError as error:
        ...     print(error)
    """


class ServerError(Error):
    """PostgreSQL could not be started or reached, or rejected a statement.

    Args:
        message: The description of the failure.
        sqlstate: PostgreSQL's error code, if it sent one. It is also an attribute.

    Example:
        >>> try:
        ...     photos.add(upload_bytes)
        ... except eulerdb.ServerError as error:
        ...     should_retry = error.sqlstate == "40001"
    """

    def __init__(self, message: str, sqlstate: str | None = None) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate


class SchemaError(Error):
    """The database has a schema, a setting or a feature that this release cannot use.

    Example:
        >>> try:
        ...     eulerdb.connect(url)
        ... except eulerdb.SchemaError as error:
        ...     print(error)
    """


class DamageError(Error):
    """Stored data are corrupt: they violate an invariant.

    Example:
        >>> try:
        ...     photos.check()
        ... except eulerdb.DamageError as error:
        ...     print(error)
    """
