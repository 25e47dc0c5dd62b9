"""The loopback HTTP server behind `cosegment review`."""

import logging
import threading
import webbrowser
from contextlib import closing

import waitress

from cosegment.core.errors import CosegmentError
from cosegment.output.terminal import print_stderr, print_stdout
from cosegment.pipeline.runtime.cluster import Cluster
from cosegment.review.app import create_app
from cosegment.review.authentication import RequestAuthenticator
from cosegment.review.propagation_worker import PropagationWorker
from cosegment.review.session import ReviewSession
from cosegment.storage.filesystem.files import PathLike

THREAD_COUNT = 8  # A browser opens six connections, and a stroke must not queue behind thumbnails.
MAX_REQUEST_SIZE = 2**22  # Bytes. This is enough for a stroke of several minutes.


def serve_review(output_path: PathLike, port: int, open_browser: bool) -> None:
    """Serve the review page on 127.0.0.1 until the process is interrupted.

    Parameters
    ----------
    output_path : path
        Output directory of a finished run.
    port : int
        TCP port, or 0 for any free port.
    open_browser : bool
        Whether to open the page in the default browser. Its URL is printed in either case.

    Raises
    ------
    CosegmentError
        If `output_path` has no finished run, or `port` is unavailable.
    """
    # Waitress warns whenever a request is queued, which is normal here.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    with Cluster() as cluster:
        session = ReviewSession(output_path, cluster)
        authenticator = RequestAuthenticator()
        propagation_worker = PropagationWorker(session)
        app = create_app(session, propagation_worker, authenticator)
        try:
            server = waitress.create_server(
                app, host="127.0.0.1", port=port, threads=THREAD_COUNT, max_request_body_size=MAX_REQUEST_SIZE
            )
        except OSError as error:
            raise CosegmentError(
                f"Cannot listen on port {port}: {error.strerror}. Use another port."
            ) from None
        with closing(server), propagation_worker:
            url_prefix = f"http://127.0.0.1:{server.effective_port}/?token="
            print_stdout(url_prefix + authenticator.token)
            print_stderr("Corrections are saved as you make them. Press Ctrl-C to stop.")
            if open_browser:
                # With a text-mode browser, webbrowser.open blocks until the browser exits.
                one_time_url = url_prefix + authenticator.create_one_time_token()
                threading.Thread(target=webbrowser.open, args=[one_time_url], daemon=True).start()
            server.run()
