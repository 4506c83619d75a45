"""Run the README's first shell and Python examples as a new user would, from a built wheel.

    python .ci/check_readme.py WHEEL SAMPLE_DIRECTORY QUERY_IMAGE

The query must be an edited copy of one of the samples.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import urllib.request
import venv
from pathlib import Path

README = (Path(__file__).parents[1] / "README.md").read_text()


def get_first_example(language):
    return re.search(rf"^```{language}\n(.*?)^```", README, re.S | re.M)[1]


def run_command(command):
    print(f"$ {command}", flush=True)
    output = subprocess.check_output(command, shell=True, text=True, stdin=subprocess.DEVNULL)
    print(output[-2000:], flush=True)
    return output


def check_server(command):
    with subprocess.Popen(shlex.split(command, comments=True), stdout=subprocess.PIPE) as server:
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            url = server.stdout.readline().decode().strip()
            for page in ("", "duplicates", "index", "results.css", "static/page.css"):
                assert opener.open(url + page).read()
        finally:
            server.terminate()


def check_readme(wheel, sample_directory, query_image, home):
    shutil.copytree(sample_directory, home / "Pictures")
    shutil.copy(query_image, home / "query.jpg")
    venv.create(home / "venv", with_pip=True)
    os.chdir(home)
    for name in ("EULERDB_URL", "PYTHONPATH"):
        os.environ.pop(name, None)
    os.environ["PATH"] = f"{home}/venv/bin:{os.environ['PATH']}"
    install, *commands = get_first_example("sh").splitlines()
    assert install.startswith('pip install ".[')
    run_command(install.replace('".[', f'--quiet "{wheel}['))

    os.environ |= {"HOME": str(home), "XDG_DATA_HOME": str(home / "data")}
    for command in commands:
        if command.startswith("eulerdb serve"):
            check_server(command)
        else:
            run_command(command)
    (home / "example.py").write_text(get_first_example("python"))
    assert " True " in run_command("python example.py").splitlines()[0]

    if (coil := Path(os.environ["EULERDB_DATA"], "coil20")).is_dir():
        run_command(shlex.join(["eulerdb", "ingest", str(coil), "-c", "coil"]))
        search = ["eulerdb", "search", str(coil / "obj1__0.png"), "-c", "coil", "--json"]
        assert '"copy": true' in run_command(shlex.join(search))


if __name__ == "__main__":
    os.environ["EULERDB_DATA"] = os.path.abspath(os.environ.get("EULERDB_DATA", "../shared/data"))
    with tempfile.TemporaryDirectory() as directory:
        check_readme(*map(os.path.abspath, sys.argv[1:]), Path(directory))
