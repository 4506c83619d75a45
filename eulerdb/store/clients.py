"""Running PostgreSQL's client programs.

No connection parameter is on a command line, which other users can read. Each goes in its
environment variable or, if it has none (as `sslpassword`), in a private service file.
"""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from eulerdb.errors import InputError, ServerError
from eulerdb.store.address import LIBPQ_VARIABLES, Parameters
from eulerdb.store.embedded.binaries import find_client_program
from eulerdb.store.session import Session

# The service is already resolved, and the encoding and name are the program's own.
_OMITTED_PARAMETERS = ("service", "servicefile", "client_encoding", "fallback_application_name")
_OVERRIDING_VARIABLES = {*LIBPQ_VARIABLES.values(), "PGREQUIRESSL"} - {"PGCLIENTENCODING"}
# The first version with each parameter that authentication depends on. Older programs would
# ignore the variable, or reject the service file.
_MINIMUM_VERSIONS = {
    "require_auth": 16,
    "sslcertmode": 16,
    "sslnegotiation": 17,
    "scram_client_key": 18,
    "scram_server_key": 18,
    "oauth_issuer": 18,
    "oauth_client_id": 18,
    "oauth_client_secret": 18,
    "oauth_scope": 18,
    "sslkeylogfile": 18,
}
_DEFAULT_VALUES = {("sslcertmode", "allow"), ("sslnegotiation", "postgres")}


def get_parameters(session: Session) -> Parameters:
    """Return the parameters in effect for `session`, from all of libpq's sources."""
    return {
        name: value
        for name, value in session.driver.get_connection_parameters().items()
        if value and name not in _OMITTED_PARAMETERS and (name, value) not in _DEFAULT_VALUES
    }


def find_program(name: str, parameters: Parameters, minimum_major: int = 0) -> str:
    """Find a program of at least version `minimum_major` that supports all `parameters`."""
    major = max([minimum_major, *(_MINIMUM_VERSIONS.get(keyword, 0) for keyword in parameters)])
    return find_client_program(name, major or None)


def run_psql(parameters: Parameters, arguments: list[str]) -> int:
    command = [find_program("psql", parameters), *arguments]
    with (
        _build_environment(parameters) as environment,
        subprocess.Popen(command, env=environment) as child,
    ):
        while child.returncode is None:
            with suppress(KeyboardInterrupt):  # Ctrl-C is for the program
                child.wait()
    return child.returncode


def run_program(program: str, parameters: Parameters, arguments: list[str]) -> None:
    command = [program, "--no-password", *arguments]
    with _build_environment(parameters) as environment:
        result = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
    if result.returncode:
        raise build_error(program, result.stderr)


def build_error(program: str, stderr: bytes) -> ServerError:
    lines = stderr.decode(errors="replace").splitlines() or [f"{program} was stopped"]
    return ServerError(next((line for line in lines if "error:" in line), lines[-1]))


@contextmanager
def _build_environment(parameters: Parameters) -> Iterator[dict[str, str]]:
    environment = {
        name: value for name, value in os.environ.items() if name not in _OVERRIDING_VARIABLES
    }
    service_lines = []
    for name, value in parameters.items():
        if name in LIBPQ_VARIABLES:
            environment[LIBPQ_VARIABLES[name]] = value
        elif "\n" in value or value != value.rstrip():
            raise InputError(
                f"{name} has a line break or trailing whitespace, which libpq's service file "
                "cannot hold"
            )
        else:
            service_lines.append(f"{name}={value}\n")
    if not service_lines:
        yield environment
        return
    with tempfile.NamedTemporaryFile(prefix="eulerdb-", delete_on_close=False) as file:
        file.write(os.fsencode("".join(["[eulerdb]\n", *service_lines])))
        file.close()
        yield environment | {"PGSERVICEFILE": file.name, "PGSERVICE": "eulerdb"}
