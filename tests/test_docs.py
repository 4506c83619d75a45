"""The examples in the docs run, and their links and references to the source resolve."""

import os
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy
import pytest
import sqlalchemy
from helpers import encode_image, generate_embeddings, generate_image, write_images

import eulerdb
from eulerdb.cli import main
from eulerdb.store import address

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WEB_PAGE = ROOT / "docs" / "page.md"
# These commands install packages, set up Docker, or download a model.
EXTERNAL_COMMAND = re.compile(r"^(pip|docker|export) |dinov2")


def find_examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def find_commands(page):
    lines = "".join(find_examples(page, "sh")).splitlines()
    return [line for line in lines if not EXTERNAL_COMMAND.search(line)]


@pytest.fixture
def home_engine(tmp_path, monkeypatch):
    """A home directory with sample files, and an engine for its embedded server."""
    for directory in ("Pictures", "train", "test", "animals/cats", "animals/dogs"):
        write_images(tmp_path / directory, 2)
    for seed, name in ((1, "query.jpg"), (2, "new.jpg"), (3, "train/cat.png"), (3, "test/cat.png")):
        generate_image(seed).save(tmp_path / name)
    for name in ("points", "queries"):
        numpy.save(tmp_path / name, generate_embeddings(3, 16))
    (tmp_path / "names.txt").write_text("a\nb\nc\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    for name in ("EULERDB_URL", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    server = address.create_embedded_server(address.parse_target(None))
    url = address.to_url(server.acquire_lease()).replace("postgresql:", "postgresql+psycopg:")
    yield sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    server.release_lease()


@pytest.fixture
def run_command(monkeypatch):
    """Return a function that runs a shell line, in this process if it is one eulerdb command."""

    def run_line(line):
        arguments = [os.path.expanduser(word) for word in shlex.split(line, comments=True)]
        if arguments[0] == "eulerdb":
            monkeypatch.setattr(sys, "argv", arguments)
            with pytest.raises(SystemExit) as exit_info:
                main()
            status = exit_info.value.code
        else:
            status = subprocess.run(line, shell=True).returncode
        assert not status, line

    return run_line


@contextmanager
def start_server(line):
    """Run the command `eulerdb serve` in `line`, and yield the URL that it prints."""
    arguments = shlex.split(line, comments=True)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def test_python_examples_run(home_engine, capsys):
    variables = {
        "eulerdb": eulerdb,
        "numpy": numpy,
        "engine": home_engine,
        "upload_bytes": encode_image(generate_image(7)),
        "keys": range(5),
        "array": generate_embeddings(5, 128),
    }
    for page in PAGES:
        namespace = dict(variables)  # an example may use the earlier ones of its page
        for number, code in enumerate(find_examples(page, "python"), 1):
            exec(compile(code, f"example {number} of {page.name}", "exec"), namespace)
    assert "sku-17" in capsys.readouterr().out


def test_shell_and_sql_examples_run(home_engine, run_command):
    with home_engine.begin() as connection:
        row = "SELECT 1 sku, %s::bytea photo, 'north' shop, 2 price"
        photo = encode_image(generate_image(8))
        connection.exec_driver_sql(f"CREATE TABLE products AS {row}", (photo,))
        connection.exec_driver_sql("CREATE ROLE reader")
    for page in PAGES:
        for line in find_commands(page):
            if not line.startswith(("eulerdb serve", "curl ")):  # see test_api_examples_run
                run_command(line)
    script = "".join(code for page in PAGES for code in find_examples(page, "sql"))
    with home_engine.connect() as connection:
        for statement in re.findall(r"\S.*?;", script, re.S):
            result = connection.exec_driver_sql(statement)
            assert not result.returns_rows or result.all(), statement


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_api_examples_run(home_engine, run_command, monkeypatch):
    serve_line, *request_lines = find_commands(WEB_PAGE)
    run_command("eulerdb ingest ~/Pictures")
    with start_server(serve_line) as url:
        monkeypatch.setenv("URL", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for line in request_lines:
            run_command(line)
    assert Path("thumbnail.jpg").read_bytes().startswith(b"\xff\xd8")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_architecture_page_cites_existing_names():
    text = (ROOT / "docs" / "architecture.md").read_text()
    references = re.findall(r"`([\w/]+(?:/|\.py))(?:: ([\w.]+))?`", text)
    assert references
    for path, name in references:
        base = ROOT if path.startswith(("eulerdb/", "migrations/")) else ROOT / "eulerdb"
        assert (base / path).exists()
        if name:
            pkgutil.resolve_name(f"eulerdb.{path.removesuffix('.py').replace('/', '.')}:{name}")


def test_cited_tests_exist():
    sources = "".join(path.read_text() for path in (ROOT / "tests").glob("test_*.py"))
    for page in PAGES:
        for keyword in re.findall(r"`pytest -k (\w+)`", page.read_text()):
            assert re.search(rf"^def test_\w*{keyword}", sources, re.M), (page.name, keyword)
