"""Named parameters, and the commands that must start without importing SQLAlchemy."""

import subprocess
import sys

import pytest
import sqlalchemy as sa
from helpers import write_images

import eulerdb
from eulerdb.store.expressions import match_any
from eulerdb.store.schema import items
from eulerdb.store.statements import Statement, compile_once

RUN_COMMAND = """
import atexit, sys
from eulerdb.cli import main

atexit.register(lambda: print("sqlalchemy" in sys.modules))
main()
"""


def test_placeholders_are_numbered_by_name():
    statement = Statement("SELECT :b::int8, ':c', 'it''s :d', :a, :b")
    assert statement.sql == "SELECT $1::int8, ':c', 'it''s :d', $2, $1"
    assert statement.get_values({"a": 1, "b": 2, "unused": 3}) == [2, 1]


def test_a_variant_is_compiled_once_with_its_constants_inline():
    @compile_once
    def select_ids(limit):
        return sa.select(items.c.id).where(match_any(items.c.key, "keys")).limit(limit)

    assert select_ids(5) is select_ids(5)
    assert select_ids(5).parameter_names == ("keys",)
    assert select_ids(7).sql.endswith("LIMIT 7")


@pytest.fixture(scope="module")
def image_directory(database_url, tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    write_images(directory, 3)
    with eulerdb.connect(database_url) as db:
        db.collection("startup").ingest(directory)
    return directory


@pytest.mark.parametrize(
    ("arguments", "imports_sqlalchemy"),
    [
        (["--help"], False),
        (["search", "{}/000.png"], False),
        (["search", "--key", "{}/000.png"], False),
        (["ingest", "{}"], False),
        (["search", "{}/000.png", "--where", '{"format": "PNG"}'], True),
    ],
)
def test_which_commands_import_sqlalchemy(
    database_url, image_directory, arguments, imports_sqlalchemy
):
    arguments = [argument.replace("{}", str(image_directory)) for argument in arguments]
    options = ["--db", database_url, "-c", "startup"] if len(arguments) > 1 else []
    command = [sys.executable, "-c", RUN_COMMAND, *arguments, *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1] == str(imports_sqlalchemy)
