"""Flask routes of the review page. Images are addressed by ID, so no request contains a file path."""

from dataclasses import asdict
from http import HTTPStatus
from pathlib import Path
from typing import Any

import numpy as np
from flask import Flask, Response, abort, render_template, request, url_for
from werkzeug.exceptions import HTTPException

from cosegment.core.errors import CosegmentError
from cosegment.dataset_export import export
from cosegment.pipeline.interactive.finished_run import FinishedRun
from cosegment.pipeline.interactive.region_tracing import trace_region
from cosegment.review import rendering, serializers
from cosegment.review.authentication import RequestAuthenticator
from cosegment.review.downloads import Download, create_download_response
from cosegment.review.editor import ImageEditor
from cosegment.review.propagation_worker import PropagationWorker
from cosegment.review.scribble_layer import BRUSH_SEED_VALUES, Stroke
from cosegment.review.serializers import JsonObject
from cosegment.review.session import ReviewSession
from cosegment.review.tools import TOOLS
from cosegment.storage.exports.formats import EXPORT_FORMATS

# The editor actions that take no stroke, by their name in the URL.
EDITOR_COMMANDS = {
    "accept": ImageEditor.accept_mask,
    "absent": ImageEditor.mark_absent,
    "clear": ImageEditor.clear_correction,
    "undo": ImageEditor.undo_edit,
    "redo": ImageEditor.redo_edit,
}
MAX_NEIGHBOR_COUNT = 6  # Images in the correspondence view. More do not fit on a laptop screen.
MAX_STROKE_COORDINATE = 2**20  # Pixels. A stroke may leave the image, but not OpenCV's integer range.
MAX_STROKE_WIDTH = 2**14  # Pixels. This exceeds the width of any image.


def create_app(
    session: ReviewSession, propagation_worker: PropagationWorker, authenticator: RequestAuthenticator
) -> Flask:
    """Create the WSGI application of the review page.

    Parameters
    ----------
    session : ReviewSession
        Session that all requests share.
    propagation_worker : PropagationWorker
        Worker that propagates the corrections in the background.
    authenticator : RequestAuthenticator
        Authenticator that checks every request.

    Returns
    -------
    flask.Flask
        Application that reports errors as plain text, and a `CosegmentError` with status 409.
    """
    app = Flask(__name__)
    authenticator.register_hooks(app)
    _add_page_route(app, authenticator)
    downloads: dict[str, Download] = {}  # By export format.
    _add_image_set_routes(app, session, propagation_worker, downloads)
    _add_export_routes(app, session, downloads)
    _add_image_routes(app, session)
    _add_editor_routes(app, session)

    @app.errorhandler(CosegmentError)
    def handle_user_error(error: CosegmentError) -> Response:
        return Response(str(error).encode(errors="replace"), HTTPStatus.CONFLICT, mimetype="text/plain")

    @app.errorhandler(HTTPException)
    def handle_http_error(error: HTTPException) -> Response:
        return Response(error.description, error.code, mimetype="text/plain")

    return app


def _add_page_route(app: Flask, authenticator: RequestAuthenticator) -> None:
    """Register the route of the HTML page."""

    @app.get("/")
    def render_page() -> str:
        # A module import does not inherit the query string, so an import map adds the token to each URL.
        module_paths = Path(app.root_path, "static").glob("*.js")
        module_urls = [url_for("static", filename=path.name) for path in module_paths]
        imports = {url: f"{url}?token={authenticator.token}" for url in module_urls}
        return render_template(
            "review.html", token=authenticator.token, imports=imports, export_formats=EXPORT_FORMATS
        )


def _add_image_set_routes(
    app: Flask, session: ReviewSession, propagation_worker: PropagationWorker, downloads: dict[str, Download]
) -> None:
    """Register the routes that list the images, rename classes and propagate corrections."""

    @app.get("/images")
    def list_images() -> JsonObject:
        # Read the status first, so that a finished propagation is never reported without its masks.
        propagation_status = asdict(propagation_worker.status)
        open_image_id = request.args.get("open_image", "")
        since_revision = request.args.get("since", 0, int)
        with session.synchronize(None if "check_all" in request.args else [open_image_id]) as state:
            image_set = serializers.serialize_image_set(session, since_revision, open_image_id)
            revision = state.revision
            formats = [name for name, download in downloads.items() if download.is_current(revision)]
            return image_set | {"propagation_status": propagation_status, "downloads": formats}

    @app.get("/classes")
    def list_classes() -> JsonObject:
        with session.synchronize():
            return serializers.serialize_discovered_classes(session)

    @app.post("/classes")
    def rename_classes() -> JsonObject:
        try:
            requested_names = {int(class_id): name.strip() for class_id, name in request.get_json().items()}
        except AttributeError, ValueError:
            abort(HTTPStatus.BAD_REQUEST, "The body must be a JSON object that maps class IDs to names.")
        session.rename_classes(requested_names, request.args.get("run"))
        return {}

    @app.post("/propagation")
    def start_propagation() -> JsonObject:
        propagation_worker.start_propagation(request.args.get("group"))
        return {}

    @app.post("/propagation/undo")
    def undo_propagation() -> JsonObject:
        session.undo_propagation(request.args.get("run"), request.args.get("group"))
        return {}


def _add_export_routes(app: Flask, session: ReviewSession, downloads: dict[str, Download]) -> None:
    """Register the routes that write and download an export."""

    @app.post("/export/<export_format>")
    def write_export(export_format: str) -> JsonObject:
        with session.synchronize(None) as state:
            path = export(session.output_directory, export_format)[0].resolve()
            downloads[export_format] = Download(path, state.revision)
            return {"path": str(path)}

    @app.get("/export/<export_format>")
    def download_export(export_format: str) -> Response:
        if export_format not in downloads:
            abort(HTTPStatus.NOT_FOUND, "This format has not been exported. Export it first.")
        download = downloads[export_format]
        with session.synchronize() as state:
            if not download.is_current(state.revision):
                raise CosegmentError(f"{download.path} is out of date. Export again.")
            return create_download_response(download.path)


def _add_image_routes(app: Flask, session: ReviewSession) -> None:
    """Register the routes that serve an image's pixels and its region correspondences."""

    def locate_image(image_id: str) -> tuple[FinishedRun, int]:
        """Return the current run and the image's index, for use outside the session's lock."""
        with session.synchronize() as state:
            return state.finished_run, session.get_image_index(image_id)

    @app.get("/images/<image_id>/overlay")
    def get_overlay(image_id: str) -> Response:
        with session.synchronize() as state:
            return _create_jpeg_response(state.load_thumbnail(session.get_image_index(image_id)))

    @app.get("/images/<image_id>/preview")
    def get_preview_image(image_id: str) -> Response:
        run, image_index = locate_image(image_id)
        return _create_jpeg_response(rendering.encode_jpeg(run.load_display_image(image_index).pixels))

    @app.get("/images/<image_id>/original")
    def get_original_image(image_id: str) -> Response:
        run, image_index = locate_image(image_id)
        return _create_jpeg_response(rendering.encode_jpeg(run.load_original_pixels(image_index)))

    @app.get("/images/<image_id>/traces")
    def get_region_traces(image_id: str) -> JsonObject:
        x_fraction = request.args.get("x", -1.0, float)
        y_fraction = request.args.get("y", -1.0, float)
        if not (0 <= x_fraction <= 1 and 0 <= y_fraction <= 1):
            abort(HTTPStatus.BAD_REQUEST, "x and y must be fractions of the image size, from 0 to 1.")
        run, image_index = locate_image(image_id)
        traces = trace_region(run.get_image_handle(image_index), x_fraction, y_fraction, MAX_NEIGHBOR_COUNT)
        return {"traces": [serializers.serialize_region_trace(run, trace) for trace in traces]}


def _add_editor_routes(app: Flask, session: ReviewSession) -> None:
    """Register the routes that read and edit one image's mask."""
    action_names = ", ".join([*TOOLS, *EDITOR_COMMANDS])

    @app.get("/images/<image_id>")
    def get_image_view(image_id: str) -> JsonObject:
        with session.synchronize([image_id]):
            return serializers.serialize_image_view(session, image_id)

    @app.post(f"/images/<image_id>/<any({action_names}):action>")
    def edit_image(image_id: str, action: str) -> JsonObject:
        tab_id = request.args.get("tab", "")
        expected_version = request.args.get("version")
        with session.edit_image(image_id, tab_id, expected_version) as editor:
            previous_version = editor.state.compute_version(editor.image_index)
            if action in TOOLS:
                editor.apply_tool(action, _parse_stroke(request.get_json()))
            else:
                EDITOR_COMMANDS[action](editor)
            view = serializers.serialize_image_view(session, image_id)
            return view | {"previous_version": previous_version}


def _create_jpeg_response(jpeg_data: bytes) -> Response:
    """Create a cacheable response. The page puts a version in the URL, so a cached copy is never stale."""
    return Response(jpeg_data, mimetype="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})


def _parse_stroke(body: Any) -> Stroke:
    """Convert a JSON request body to a stroke, or abort with status 400 if it is invalid."""
    try:
        points = np.array(body["points"], float)
        width = float(body["width"])
        has_valid_points = points.shape[1:] == (2,) and (np.abs(points) < MAX_STROKE_COORDINATE).all()
        if has_valid_points and 0 < width < MAX_STROKE_WIDTH:
            return Stroke(
                points,
                width,
                seed_value=BRUSH_SEED_VALUES[body["brush"]],
                is_exact=bool(body.get("exact")),
                class_id=int(body.get("class") or 0),
            )
    except KeyError, TypeError, ValueError, OverflowError:
        pass
    abort(
        HTTPStatus.BAD_REQUEST,
        "A stroke must have points [[x, y], …], a positive width, and brush 'object' or 'background'.",
    )
