import re
import socket
from pathlib import Path

import numpy as np
import psycopg
import pytest
import typer
import yaml
from helpers import generate_image, run_cli, write_images

import eulerdb
from eulerdb.cli import app
from eulerdb.store import address

ROOT = Path(__file__).parents[1]


def test_common_commands_end_to_end(run_command, tmp_path, monkeypatch):
    paths = write_images(tmp_path, 12)
    status, (report,), _ = run_command("ingest", tmp_path, "--json")
    assert (status, report["added"], report["failed"]) == (0, 12, [])
    _, lines, _ = run_command("search", paths[3], paths[1], "-k", 2, "--json")
    assert [(line["query"], line["hits"][0]["key"], len(line["hits"])) for line in lines] == [
        (str(path), str(path), 2) for path in (paths[3], paths[1])
    ]
    _, (line,), _ = run_command("range", paths[3], "--alpha", 0.1, "--json")
    assert (line["hits"][0]["copy"], len(line["box"])) == (True, 4)
    _, (line,), _ = run_command("features", paths[0], "--json")
    assert tuple(line["euler"]) == eulerdb.euler_vector(np.asarray(generate_image(0).convert("L")))
    assert (
        "plan: cluster"
        in run_command("explain", paths[0], "--feature", "euler", "--plan", "cluster")[1]
    )
    assert "euler has 4 clusters" in run_command("reindex", "--max-size", 4)[1]
    monkeypatch.chdir(tmp_path)
    assert run_command("delete", paths[0].name)[:2] == (0, "1 deleted\n")
    assert run_command("delete", paths[0].name)[0] == 1
    assert (
        run_command("info", "--json")[1][0]["items"]
        == run_command("check", "--json")[1][0]["items"]
        == 11
    )
    assert run_command("drop", "--yes")[0] == 0
    assert paths[0].exists()


def test_add_and_search_vectors(run_command, tmp_path):
    np.save(tmp_path / "rows.npy", np.eye(3))
    (tmp_path / "keys").write_bytes("\ufeffa\r\né\r\nc\r\n".encode())
    (tmp_path / "fields").write_text('{"n": 1}\n{"n": 2}\n{"n": 3}')
    assert (
        run_command(
            "add-vectors",
            tmp_path / "rows.npy",
            "--keys",
            tmp_path / "keys",
            "--metadata",
            tmp_path / "fields",
            "--metric",
            "cosine",
        )[0]
        == 0
    )
    _, lines, _ = run_command(
        "search", tmp_path / "rows.npy", "-k", 1, "--where", '{"n": [1, 2]}', "--json"
    )
    assert [(line["hits"][0]["key"], round(line["hits"][0]["distance"])) for line in lines] == [
        ("a", 0),
        ("é", 0),
        ("a", 1),
    ]
    assert run_command("add-vectors", tmp_path / "keys")[0] == 1


def test_invalid_file_does_not_affect_others(run_command, tmp_path):
    (valid_path,) = write_images(tmp_path, 1)
    (invalid_path := tmp_path / "bad\x1b[2J\n.jpg").write_text("text")
    status, (report,), stderr = run_command("ingest", tmp_path, "--json")
    assert (status, report["added"], report["failed"][0]["key"]) == (1, 1, str(invalid_path))
    assert stderr.splitlines()[1:] == [
        f"eulerdb: {tmp_path}/bad\\x1b[2J\\n.jpg: not an image in a supported format"
    ]
    status, lines, stderr = run_command("search", invalid_path, valid_path, "--json")
    assert (status, [len(line["hits"]) for line in lines], stderr.count("\n")) == (1, [0, 1], 1)


def test_exit_status_of_errors_and_invalid_usage(run_command, tmp_path):
    (path,) = write_images(tmp_path, 1)
    status, _, stderr = run_command("search", path)
    assert (status, stderr.count("\n"), "there is no collection" in stderr) == (1, 1, True)
    run_command("ingest", path)
    for args in (
        ("search",),
        ("search", path, "-k", 0),
        ("search", path, "--plan", "x"),
        ("range", path),
    ):
        assert run_command(*args)[0] == 2


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://me:s3cret@127.0.0.1:{}/db",
        "postgresql+psycopg://me@127.0.0.1:{}/db?password=s3cret",
        "host=127.0.0.1 port={} password=s3cret",
        "postgresql://me:a@s3cret@127.0.0.1:{}/db",
        "postgresql://me:s3cret/a@127.0.0.1:{}/db",
        "postgresql://me:s3cret%zz@127.0.0.1:{}/db",
        "postgress://me:s3cret@127.0.0.1:{}/db",
        "me:s3cret@127.0.0.1:{}/db",
    ],
)
def test_an_unreachable_server_gives_one_line_without_the_password(run_command, template):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        status, stdout, stderr = run_command(
            "info", "--db", template.format(unused_socket.getsockname()[1])
        )
    assert (status > 0, stdout, stderr.count("\n"), "s3cret" in stderr) == (True, "", 1, False)


def test_a_wrong_password_gives_one_line(tmp_path):
    server = address.create_embedded_server(tmp_path)
    with psycopg.connect(**server.acquire_lease()) as connection:
        connection.execute("CREATE ROLE guest LOGIN PASSWORD 'right'")
    server.release_lease()
    (server.directory / "data" / "pg_hba.conf").write_text("local all all scram-sha-256\n")
    result = run_cli(
        "info",
        "--db",
        address.to_url(server.acquire_lease() | {"user": "guest", "password": "s3cret"}),
    )
    server.release_lease()
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "password authentication failed" in result.stderr
    assert "s3cret" not in result.stderr


def test_psql_shows_clusters(coil_collection, database_url):
    query = "SELECT sum(size) FROM eulerdb.clusters WHERE collection = :'collection'"
    assert (
        run_cli(
            "psql", "--db", database_url, "--collection", "coil", "--", "-At", input=query
        ).stdout
        == "1440\n"
    )
    assert run_cli("psql", "--db", database_url, "--", "-c", "nonsense").returncode == 1


def test_every_command_is_documented_with_an_example():
    manual = (ROOT / "docs" / "command-line.md").read_text()
    commands = dict(typer.main.get_command(app).commands)
    commands |= {f"db {name}": command for name, command in commands.pop("db").commands.items()}
    for name, command in commands.items():
        assert f"Example: eulerdb {name}" in command.help
        assert f"`eulerdb {name}" in manual
        options = {
            option for param in command.params for option in param.opts if option.startswith("--")
        }
        assert options >= {"--db", "--collection", "--json"}
        assert not {option for option in options if option not in manual}


def test_compose_listens_on_loopback_and_has_no_password():
    (service,) = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"].values()
    assert all(port.startswith("127.0.0.1:") for port in service["ports"])
    assert re.fullmatch(r"\$\{\w+:\?.*\}", service["environment"]["POSTGRES_PASSWORD"])
