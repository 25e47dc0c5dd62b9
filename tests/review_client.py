"""In-process client of the review server, which needs neither a browser nor a socket."""

from cosegment.pipeline.runtime.cluster import Cluster
from cosegment.review.app import create_app
from cosegment.review.authentication import RequestAuthenticator
from cosegment.review.propagation_worker import PropagationWorker
from cosegment.review.session import ReviewSession, compute_image_id

# A foreground stroke on the background of every test image.
CORNER_STROKE = {"points": [[4, 4], [12, 4]], "width": 5, "brush": "object"}
# A background stroke on the disc of every test image.
CENTER_STROKE = {"points": [[36, 32], [44, 32]], "width": 5, "brush": "background"}
# A background stroke on the square in `workspace_with_distractor`.
DISTRACTOR_STROKE = {"points": [[73, 16], [85, 16]], "width": 7, "brush": "background"}


class ReviewClient:
    """Start a review session and send requests to it. Images are addressed by name."""

    def __init__(self, output_path, dask_client):
        self.session = ReviewSession(output_path, Cluster(client=dask_client))
        self.authenticator = RequestAuthenticator()
        self.app = create_app(self.session, PropagationWorker(self.session), self.authenticator)

    def send_request(self, method, path, body=None, status=200, **query):
        """Send an authenticated request, assert its `status`, and return its JSON or bytes."""
        query["token"] = self.authenticator.token
        response = self.app.test_client().open(path, method=method, json=body, query_string=query)
        assert response.status_code == status, response.text
        return response.json if response.is_json else response.data

    def get_image_view(self, name):
        return self.send_request("GET", f"/images/{compute_image_id(name)}")

    def post_action(self, action, name, body=None, **query):
        return self.send_request("POST", f"/images/{compute_image_id(name)}/{action}", body, **query)

    def draw_stroke(self, name, stroke, **overrides):
        return self.post_action("draw", name, stroke | overrides)

    def propagate_corrections(self, group=None, progress=None):
        """Propagate the corrections synchronously, bypassing the background worker."""
        self.session.propagate_corrections(group, progress)

    def undo_propagation(self, **query):
        return self.send_request("POST", "/propagation/undo", **query)

    def get_cards(self):
        """Return the card of every image by name, after checking all files for external changes."""
        return {card["name"]: card for card in self.send_request("GET", "/images", check_all=1)["cards"]}

    def find_images_with(self, field):
        """Return the names of the images whose card has a truthy `field`."""
        return {name for name, card in self.get_cards().items() if card[field]}

    def read_mask(self, name):
        return self.session.output_directory.read_mask(name)

    def read_masks(self):
        """Return the bytes of every mask array, by image name."""
        return {name: self.read_mask(name).tobytes() for name in self.find_images_with("image_key")}

    def find_changed_masks(self, previous_masks):
        """Return the names of the images whose masks differ from an earlier result of `read_masks`."""
        return {name for name, mask in self.read_masks().items() if mask != previous_masks[name]}
