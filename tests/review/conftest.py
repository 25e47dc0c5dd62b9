"""Fixtures of the browser tests."""

import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import sync_playwright
from review_browser import LAPTOP_VIEWPORT, InProcessServer


@pytest.fixture(scope="module")
def browser():
    chromium_path = shutil.which("chromium")
    if not chromium_path:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium_path, args=["--disable-background-networking"])


@pytest.fixture
def browser_context(browser):
    """A context that fails the test on an uncaught script error or a request to another host."""
    context = browser.new_context(viewport=LAPTOP_VIEWPORT, has_touch=True)
    violations = []

    def record_external_request(request):
        if urlsplit(request.url).hostname not in ("127.0.0.1", None):
            violations.append(request.url)

    context.on("weberror", lambda web_error: violations.append(web_error.error))
    context.on("request", record_external_request)
    yield context
    context.close()
    assert violations == []


@pytest.fixture
def start_server(workspace, dask_client, browser_context):
    """A function that starts an `InProcessServer`, and returns it with an open tab."""
    servers = []

    def start_in_thread():
        server = InProcessServer(workspace / "out", dask_client, browser_context)
        servers.append(server)
        return server, server.open_tab()

    yield start_in_thread
    for server in servers:
        server.http_server.shutdown()
