"""Tests of the review server's authentication and request validation."""

import socket

import pytest

from cosegment.pipeline.runtime.cluster import Cluster
from cosegment.review.app import create_app
from cosegment.review.authentication import RequestAuthenticator
from cosegment.review.propagation_worker import PropagationWorker
from cosegment.review.session import ReviewSession, compute_image_id

IMAGE_ID = compute_image_id("img_00")
STROKE = {"points": [[4, 4]], "width": 3, "brush": "object"}


@pytest.fixture
def authenticator():
    return RequestAuthenticator()


@pytest.fixture
def http_client(workspace_with_run, authenticator):
    """Flask's test client, which opens no socket."""
    session = ReviewSession(workspace_with_run / "out", Cluster())
    return create_app(session, PropagationWorker(session), authenticator).test_client()


def request_all_routes(http_client, token, headers=None):
    """Request every route with each of its methods, and return the set of status codes."""
    url_values = {"image_id": IMAGE_ID, "action": "draw", "export_format": "csv", "filename": "main.js"}
    status_codes = set()
    for rule in http_client.application.url_map.iter_rules():
        _, path = rule.build({name: url_values[name] for name in rule.arguments})
        for method in rule.methods:
            response = http_client.open(
                path, method=method, query_string={"token": token}, headers=headers, json=STROKE
            )
            status_codes.add(response.status_code)
    return status_codes


@pytest.mark.parametrize("token", [None, "", "wrong", "é"])
def test_all_routes_with_invalid_token_are_forbidden(workspace, http_client, token):
    assert request_all_routes(http_client, token) == {403}
    assert not (workspace / "out/scribbles").exists()


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "site.invalid"},
        {"Host": "localhost.site.invalid:80", "Origin": "http://localhost.site.invalid:80"},
        {"Host": "localhost:80@site.invalid"},
        {"Origin": "http://site.invalid"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "image"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"},
    ],
)
def test_all_routes_with_other_host_or_origin_are_forbidden(workspace, http_client, authenticator, headers):
    assert request_all_routes(http_client, authenticator.token, headers) == {403}
    assert not (workspace / "out/scribbles").exists()


def test_page_via_link_or_forwarded_port_is_served(http_client, authenticator):
    link_headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    forwarded_port_headers = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    for headers in (link_headers, forwarded_port_headers):
        response = http_client.get(f"/?token={authenticator.token}", headers=headers)
        assert response.status_code == 200
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]


def test_one_time_token_redirects_once_and_is_then_forbidden(http_client, authenticator):
    url = f"/?token={authenticator.create_one_time_token()}"
    assert http_client.get(url).location == f"/?token={authenticator.token}"
    assert http_client.get(url).status_code == 403


@pytest.mark.parametrize(
    "path",
    [
        "/run.json",
        "/static/../session.py",
        "/static/%2e%2e/session.py",
        "/images/img_00/original",
        "/images/..%2f..%2ftruth%2fimg_00/original",
        f"/images/{compute_image_id('../../truth/img_00')}/overlay",
    ],
)
def test_request_for_file_outside_run_images_is_rejected(http_client, authenticator, path):
    query = f"?token={authenticator.token}"
    assert http_client.get(f"/images/{IMAGE_ID}/original{query}").mimetype == "image/jpeg"
    assert http_client.get(path + query).status_code in (404, 409)


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"points": []},
        {"points": [[1]]},
        {"points": [[1e30, 0]]},
        {"width": "nan"},
        {"width": 0},
        {"brush": []},
    ],
)
def test_draw_with_malformed_stroke_is_rejected_and_saves_nothing(
    workspace, http_client, authenticator, invalid_fields
):
    url = f"/images/{IMAGE_ID}/draw?token={authenticator.token}"
    assert http_client.post(url, json=STROKE | invalid_fields).status_code == 400
    assert not (workspace / "out/scribbles").exists()
    assert http_client.post(url, json=STROKE).status_code == 200


def test_review_command_with_port_in_use_reports_error(workspace_with_run):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
        assert "Cannot listen" in workspace_with_run.run_cli_expect_error("review", "out", "--port", port)
