"""The Add tool in a run with SAM 2."""

from review_client import CENTER_STROKE, ReviewClient

from cosegment.tasks.metrics.binary import compute_iou
from cosegment.tasks.networks.sam2 import Sam2Embedding


def test_click_with_outliner_adds_object_without_encoding_again(
    sam2_weights, workspace, dask_client, monkeypatch
):
    options = "--preset", "classic", "--outliner", "sam2", "--all-present"
    workspace.run_cli_expect_success("run", "photos/img_00.png", "-o", "out", *options)
    client = ReviewClient(workspace / "out", dask_client)
    click = CENTER_STROKE | {"points": [[38, 32]], "brush": "object"}
    client.post_action("delete", "img_00", click)
    assert not client.read_mask("img_00")[32, 38]
    monkeypatch.delattr(Sam2Embedding, "from_features")
    monkeypatch.delattr("cosegment.tasks.instances.instance_editing.estimate_box_at_point")

    client.post_action("add", "img_00", click)

    assert compute_iou(client.read_mask("img_00"), workspace.read_mask("truth/img_00.png")) > 95
