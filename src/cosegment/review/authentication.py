"""Request authentication and security headers of the review server."""

import secrets
from http import HTTPStatus
from urllib.parse import urlencode

from flask import Flask, Response, abort, g, redirect, request
from werkzeug.wrappers import Response as BaseResponse

ALLOWED_HOSTS = ("127.0.0.1", "localhost")  # Any other host name indicates DNS rebinding.
TOKEN_BYTE_COUNT = 24  # Random bytes in an access token.
NONCE_BYTE_COUNT = 16  # Random bytes in the nonce that permits the inline import map.
SECURITY_HEADERS = {
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self' 'nonce-{nonce}'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


class RequestAuthenticator:
    """Reject requests that lack the access token, are cross-origin, or name another host.

    Attributes
    ----------
    token : str
        Random access token that each request must pass as the query parameter ``token``.
    """

    def __init__(self) -> None:
        self.token = secrets.token_urlsafe(TOKEN_BYTE_COUNT)
        self._one_time_tokens: set[str] = set()

    def create_one_time_token(self) -> str:
        """Return a token that redirects to the page once.

        Other local users can read a browser's command line, so it must not contain the access token.
        """
        one_time_token = secrets.token_urlsafe(TOKEN_BYTE_COUNT)
        self._one_time_tokens.add(one_time_token)
        return one_time_token

    def register_hooks(self, app: Flask) -> None:
        """Authenticate every request to `app`, and add the security headers to every response."""
        app.before_request(self._authenticate_request)
        app.after_request(_add_security_headers)

    def _authenticate_request(self) -> BaseResponse | None:
        """Return None for a valid token and a redirect for a one-time token, or abort with status 403."""
        g.nonce = secrets.token_urlsafe(NONCE_BYTE_COUNT)
        _validate_host_and_origin()
        token = request.args.get("token", "")
        if token in self._one_time_tokens:
            self._one_time_tokens.remove(token)
            return redirect(f"/?{urlencode({'token': self.token})}")
        if not secrets.compare_digest(token.encode(), self.token.encode()):
            abort(
                HTTPStatus.FORBIDDEN,
                "The token is invalid. Open the URL that `cosegment review` printed; it changes on restart.",
            )
        return None


def _validate_host_and_origin() -> None:
    """Abort with status 403 if the current request names another host or is cross-origin."""
    host = request.headers.get("Host", "")
    host_name, _, port = host.partition(":")
    if host_name not in ALLOWED_HOSTS or not (port or "80").isdigit():
        abort(HTTPStatus.FORBIDDEN, f"The host must be {' or '.join(ALLOWED_HOSTS)}.")

    # Another site may link to the page, but may neither embed it nor call the server.
    is_cross_origin = request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
    is_navigation = request.headers.get("Sec-Fetch-Dest") == "document"
    expected_origin = f"http://{host}"
    origin = request.headers.get("Origin", expected_origin)
    if (is_cross_origin and not is_navigation) or origin != expected_origin:
        abort(HTTPStatus.FORBIDDEN, "Cross-origin requests are not allowed.")


def _add_security_headers(response: Response) -> Response:
    """Add the security headers to `response`, and disable caching unless the route has enabled it."""
    response.headers.update(SECURITY_HEADERS)
    response.headers["Content-Security-Policy"] = CONTENT_SECURITY_POLICY.format(nonce=g.nonce)
    response.headers.setdefault("Cache-Control", "no-store")
    return response
