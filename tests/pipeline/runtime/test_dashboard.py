"""The local dashboard, requested over HTTP."""

import logging
import urllib.error
import urllib.request

import pytest
from bokeh.client import pull_session

from cosegment.pipeline.runtime.cluster import Cluster


def test_dashboard_shows_stage_counts_and_omits_benchmark_page():
    with Cluster(workers=1) as cluster:
        cluster.update_progress("decode", 66, 66)
        url = cluster.get_client().dashboard_link
        cluster.update_progress("features", 9, 66)
        urllib.request.urlopen(url).close()
        with pull_session(url=url) as session:
            progress_bars = session.document.get_model_by_name("task_progress").renderers[-1].data_source.data
        with pytest.raises(urllib.error.HTTPError):
            urllib.request.urlopen(url.replace("status", "hardware"))
    assert dict(zip(progress_bars["name"], progress_bars["done"], strict=True)) == {
        "decode": "66 / 66",
        "features": "9 / 66",
    }


def test_cluster_silences_dask_loggers_only_while_open():
    loggers = [*map(logging.getLogger, ["tornado.application", "bokeh.server.views.ws", "distributed.gc"])]
    with Cluster(workers=1) as cluster:
        urllib.request.urlopen(cluster.get_client().dashboard_link).close()
        assert not any(logger.isEnabledFor(logging.ERROR) for logger in loggers)
    assert all(logger.isEnabledFor(logging.ERROR) for logger in loggers)
