"""The `status` command, and the states of the runs in a store."""

import json

import pytest

import cosegment
from cosegment.pipeline.runtime import run_registry

STORE = "out/store.zarr"


@pytest.fixture
def run_recorder(workspace_with_run):
    """The recorder of a new run that has not started, in the workspace's store."""
    job, _ = run_registry.load_finished_job(str(workspace_with_run / STORE))
    return run_registry.RunRecorder.from_job(job)


def test_status_as_text_and_json_includes_source(baseline_run):
    workspace, _ = baseline_run

    def run_status_command(*arguments):
        return workspace.run_cli_expect_success("status", "--store", STORE, *arguments).stdout

    (status,) = json.loads(run_status_command("--json"))
    assert (status["state"], status["photos"], status["source"]) == ("done", 4, str(workspace / "photos"))
    assert run_status_command().strip().endswith(status["source"])
    assert json.loads(run_status_command(status["id"], "--json")) == status
    assert json.loads(run_status_command("--wait", "--json")) == status


def test_waiting_run_does_not_time_out_and_can_be_cancelled(workspace_with_run, run_recorder, monkeypatch):
    store = str(workspace_with_run / STORE)
    with run_recorder.mark_waiting():
        monkeypatch.setattr(run_registry, "HEARTBEAT_TIMEOUT_SECONDS", -1)
    assert cosegment.status(store).state == "waiting"
    assert "is waiting" in workspace_with_run.run_cli_expect_error("fetch", "--store", STORE, "-o", "fetched")
    assert "cancel it" in workspace_with_run.run_cli_expect_error("prune", "--store", STORE)
    assert cosegment.cancel(store).state == "cancelled"


def test_status_after_disconnect_during_submission_is_failed(workspace_with_run, run_recorder):
    with pytest.raises(run_registry.ClusterDisconnectedError), run_recorder.mark_waiting():
        raise run_registry.ClusterDisconnectedError("The scheduler disconnected.")
    assert cosegment.status(str(workspace_with_run / STORE)).state == "failed"
