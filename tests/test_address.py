"""Parsing the target of `connect`. Only the last test opens a connection."""

from pathlib import Path

import pytest
import sqlalchemy
from psycopg.conninfo import conninfo_to_dict, make_conninfo

import eulerdb
from eulerdb.store import address


@pytest.mark.parametrize("keyword", address.LIBPQ_DEFAULTS)
def test_any_libpq_keyword_can_come_first(keyword):
    for target in (f"{keyword}=5", f" {keyword} = '5' host=db dbname='a b'"):
        assert address.parse_target(target) == conninfo_to_dict(target)


@pytest.mark.parametrize(
    "target",
    [
        "",
        " ",
        "localhost",
        "localhost/photos",
        "localhost:5432/photos",
        "//localhost:5432/photos",
        "db:5432",
        "3f2a9c1b77de:5432/photos",
        "1.db.example:6432",
        "a:5432,b:5432/photos",
        "db.example.com:5432",
        "db.example.com/photos",
        "192.0.2.1/photos",
        "[::1]:5432/photos",
        "user@host/db",
        "user:s3cret@host/db",
        "jdbc:postgresql://host/db",
        "jdbc:postgresql:db",
        "postgresql:/host/db",
        "pgsql:host=db",
        "DATABASE_URL=postgresql://host/db",
        "hots=db",
        "hots=db dbname=x",
        "host=db pasword=s3cret",
        "HOST=db",
        "host=db port=x",
        "'host=db dbname=x'",
        "Server=db;Database=x;Pwd=s3cret",
        "postgresql:///x?host=a:1&host=b:2&port=3",
    ],
)
def test_a_malformed_server_address_is_refused(target):
    with pytest.raises(eulerdb.InputError) as failure:
        address.parse_target(target)
    assert "s3cret" not in str(failure.value)
    if target.strip():
        assert address.parse_target(Path(target)) == Path(target)


@pytest.mark.parametrize(
    "target",
    [
        "photos",
        "my photos",
        "photos.db",
        "postgres",
        "a=b",
        "year=2024 month=01",
        "name=holiday",
        "data/host=a",
        "data/me@work",
        "2027-01-07T16:30",
        "backup 12:30",
        "./localhost:5432/photos",
        "../host=db",
        "~/12:30/me@work",
        "/srv/user@host",
        "C:\\photos",
    ],
)
def test_an_ordinary_name_is_a_directory(target):
    assert address.parse_target(target) == Path(target)


@pytest.mark.parametrize(
    "query",
    [
        "host=a:5432&host=b:5433",
        "host=a%3A5432&host=b%3A5433&target_session_attrs=read-write",
        "host=a&host=b:5433&host=c",
        "host=a:5433",
        "host=a,b&port=1,2",
        "host=a,b&port=1&port=2",
        "host=/run/a:1&host=/run/b:2",
        "host=a&options=-c+jit%3Doff&password=a%2Bb",
    ],
)
def test_a_url_means_the_same_as_in_sqlalchemy(query):
    url = f"postgresql+psycopg://me@/photos?{query}"
    engine = sqlalchemy.create_engine(url)
    _, expected = engine.dialect.create_connect_args(engine.url)
    del expected["context"]
    assert address.parse_target(url) == {name: str(value) for name, value in expected.items()}


def test_a_libpq_string_connects_and_creates_no_directory(database_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with eulerdb.connect(f"connect_timeout=5 {make_conninfo(database_url)}") as db:
        assert db.collections() == eulerdb.connect(database_url).collections()
    assert list(tmp_path.iterdir()) == []
