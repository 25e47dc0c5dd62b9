"""Removal of credentials from URLs."""

from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cosegment.core.errors import CosegmentError
from cosegment.storage.filesystem.files import File
from cosegment.storage.filesystem.urls import redact_url, redact_urls_in_text, strip_credentials
from cosegment.storage.store.store import Store

PASSWORDS = st.text("XY79/?#@:[]%& '", max_size=8)
URL_PREFIXES = st.sampled_from(["ftp://", "https://", "s3://", "zip://a.jpg::sftp://"])


@settings(derandomize=True, max_examples=300)
@given(PASSWORDS, URL_PREFIXES, st.booleans())
def test_redaction_removes_user_name_and_entire_password(password, prefix, is_percent_encoded):
    if is_percent_encoded:
        password = quote(password, safe="")
    url = f"{prefix}ann:{password}@host/photos"
    for redacted in (redact_url(url), strip_credentials(url), repr(Store(url))):
        assert set("XY79").isdisjoint(redacted)
        assert "ann" not in redacted
    if is_percent_encoded:
        assert redact_urls_in_text(f"no '{url}' here") == f"no '{prefix}host/photos' here"


@pytest.mark.parametrize(
    "url",
    ["/photos/what?@home", "s3://bucket/a@2x.png", "http://localhost:8000/a@2x.png", "zip://a@b.png::/c.zip"],
)
def test_redact_url_preserves_at_sign_in_path(url):
    assert redact_url(url) == url


def test_from_path_with_credentials_in_bucket_url_raises():
    with pytest.raises(CosegmentError, match=r"^s3://bucket/photos: set this service's credentials in env"):
        File.from_path("s3://key:secret@bucket/photos")
