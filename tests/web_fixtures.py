"""The real web server, an HTTP client, and headless Chromium."""

import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@contextmanager
def run_web_server(url, name):
    command = [sys.executable, "-m", "eulerdb", "serve", "--db", url, "-c", name, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield json.loads(server.stdout.readline())["url"]
        finally:
            server.send_signal(signal.SIGINT)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=OFFLINE_FLAGS)


@pytest.fixture
def page(browser):
    errors = []
    with closing(browser.new_page()) as page:
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: errors.append(dialog))
        page.on(
            "console", lambda message: "Content Security" in message.text and errors.append(message)
        )
        page.on("request", lambda request: "//127.0.0.1:" in request.url or errors.append(request))
        expect.set_options(timeout=120_000)
        yield page
    assert errors == []


def send_request(base_url, method, path, body=None, **headers):
    parts = urlsplit(base_url)
    with closing(http.client.HTTPConnection(parts.netloc)) as connection:
        connection.request(method, path if path[0] == "/" else parts.path + path, body, headers)
        response = connection.getresponse()
        data = response.read()
    return response.status, json.loads(data) if data[:1] == b"{" else data


def measure_smallest_font(page):
    return page.evaluate(
        """Math.min(...[...document.querySelectorAll("body *")]
        .map((element) => parseFloat(getComputedStyle(element).fontSize)))"""
    )
