"""Inputs from archives, and from FTP and HTTP servers that the tests start on the loopback interface."""

import logging
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import requires
from urllib.parse import quote

import numpy as np
import pytest
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import FTPServer

import cosegment
from cosegment.storage.filesystem.files import File

PASSWORD = "top/se@cret"
POLL_INTERVAL_SECONDS = 0.02
RUN_OPTIONS = ("-o", "out", "--preset", "classic")


@pytest.fixture
def ftp_address(workspace_with_run):
    """The host and port of an FTP server that serves the workspace to the users ann and bob."""

    class Handler(FTPHandler):
        authorizer = DummyAuthorizer()

    Handler.authorizer.add_user("ann", PASSWORD, str(workspace_with_run.path))
    Handler.authorizer.add_user("bob", "plain", str(workspace_with_run.path))
    logging.getLogger("pyftpdlib").addHandler(logging.NullHandler())
    server = FTPServer(("127.0.0.1", 0), Handler, IOLoop())
    stop_event = threading.Event()

    def run_server():
        while not stop_event.is_set():
            server.ioloop.loop(POLL_INTERVAL_SECONDS, blocking=False)
        server.close_all()

    thread = threading.Thread(target=run_server)
    thread.start()
    yield f"127.0.0.1:{server.address[1]}"
    stop_event.set()
    thread.join()


@pytest.fixture
def http_address(workspace_with_run):
    """The host and port of an HTTP server that serves the workspace, without range requests."""

    class SilentHandler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    handler_factory = partial(SilentHandler, directory=workspace_with_run.path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler_factory) as server:
        threading.Thread(target=server.serve_forever, args=[POLL_INTERVAL_SECONDS]).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def segment_images(workspace, source, **options):
    return cosegment.segment(source, store=workspace / "out/store.zarr", preset="classic", **options)


def assert_masks_match_local_run(workspace, result):
    assert not result.skipped
    assert len(result.masks) == 4
    for name, mask in result.masks.items():
        assert np.array_equal(mask, workspace.read_mask(f"out/masks/{name}.png"))


@pytest.mark.parametrize("credentials", ["bob:plain", f"ann:{quote(PASSWORD, safe='')}"])
def test_ftp_directory_gives_same_masks_as_local_directory(workspace_with_run, ftp_address, credentials):
    result = segment_images(workspace_with_run, f"ftp://{credentials}@{ftp_address}/photos")
    assert_masks_match_local_run(workspace_with_run, result)


def test_tar_archive_gives_same_masks_as_local_directory(workspace_with_run):
    archive_path = workspace_with_run / "photos.tar.gz"
    with tarfile.open(archive_path, "w:gz") as archive:
        archive.add(workspace_with_run / "photos", "photos")
    result = segment_images(workspace_with_run, f"tar://photos::{archive_path}")
    assert_masks_match_local_run(workspace_with_run, result)


def test_http_directory_gives_same_masks_and_listing_is_not_cached(workspace_with_run, http_address):
    workspace = workspace_with_run
    url = f"http://{http_address}/photos/"
    assert_masks_match_local_run(workspace, segment_images(workspace, url))
    workspace.save_image("photos/new@2x one.png", workspace.make_scene(0)[0])
    assert "new@2x one" in segment_images(workspace, url).masks


def test_annotations_and_videos_are_read_from_servers(workspace_with_run, ftp_address, http_address):
    workspace = workspace_with_run
    workspace.save_video()
    for base_url in (f"http://{http_address}", f"ftp://bob:plain@{ftp_address}"):
        result = segment_images(workspace, f"{base_url}/photos", masks=f"{base_url}/truth/img_00.png")
        assert np.array_equal(result.masks["img_00"], workspace.read_mask("truth/img_00.png"))
        video_result = cosegment.segment_video(
            f"{base_url}/clip.mp4", store=workspace / "out/store.zarr", preset="classic"
        )
        assert len(video_result.masks) == 4


def test_file_open_is_seekable_without_http_range_requests(workspace_with_run, http_address):
    offset = 2**23
    (workspace_with_run / "large").write_bytes(bytes(offset) + b"end")
    with File.from_path(f"http://{http_address}/large").open() as stream:
        stream.seek(offset)
        assert stream.read() == b"end"


def test_signed_url_is_read_and_credentials_are_not_stored(workspace_with_run, http_address):
    url = f"http://ann:s3cr3t@{http_address}/photos/img_00.png?sign=s3cr3t"
    workspace_with_run.run_cli_expect_success("run", url, *RUN_OPTIONS)
    assert workspace_with_run.list_masks() == ["img_00.png"]
    assert "s3cr3t" not in (workspace_with_run / "out/run.json").read_text()


def test_default_dependencies_include_http_support():
    requirements = requires("cosegment")
    assert any(line.startswith("fsspec[http]") and "extra" not in line for line in requirements)


@pytest.mark.parametrize("option", ["photos", "--masks", "--store"])
def test_password_with_unescaped_slash_is_rejected_and_redacted(workspace_with_run, ftp_address, option):
    url = f"ftp://ann:{PASSWORD}@{ftp_address}/photos"
    arguments = (url,) if option == "photos" else ("photos", option, url)
    message = workspace_with_run.run_cli_expect_error("run", *arguments, *RUN_OPTIONS)
    assert "%2F" in message
    assert ftp_address in message
    assert not any(fragment in message for fragment in ("top", "se@", "cret"))


def test_store_url_with_query_is_rejected_and_redacted(workspace_with_run, ftp_address):
    store_url = f"ftp://bob:plain@{ftp_address}/store?sign=s3cr3t"
    message = workspace_with_run.run_cli_expect_error("run", "photos", *RUN_OPTIONS, "--store", store_url)
    assert "cannot have a query" in message
    assert "s3cr3t" not in message
    assert "plain" not in message
