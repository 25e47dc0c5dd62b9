"""Batching and windowing of tasks."""

from graphlib import TopologicalSorter
from types import SimpleNamespace

import numpy as np
import pytest

from cosegment.pipeline.runtime.scheduler import batch_tasks, split_independent_tasks


def create_task(key, stage):
    return SimpleNamespace(key=str(key), stage=SimpleNamespace(name=stage))


@pytest.mark.parametrize("seed", range(10))
def test_batch_tasks_with_random_graph_gives_acyclic_partition(seed):
    rng = np.random.default_rng(seed)
    tasks = [create_task(key, rng.choice(["functional_maps", "random_walk"])) for key in range(300)]
    dependencies = {
        task.key: list(map(str, rng.integers(-key - 1, key, 2))) for key, task in enumerate(tasks)
    }
    batches = batch_tasks(tasks, dependencies, 1)
    batch_indices = {task.key: index for index, batch in enumerate(batches) for task in batch}
    assert len(batches) < sum(map(len, batches)) == len(batch_indices) == len(tasks)
    assert all(len({task.stage.name for task in batch}) == 1 for batch in batches)
    batch_dependencies = {
        index: {
            batch_indices[key] for task in batch for key in dependencies[task.key] if key in batch_indices
        }
        for index, batch in enumerate(batches)
    }
    assert len(list(TopologicalSorter(batch_dependencies).static_order())) == len(batches)


def test_batch_tasks_leaves_no_thread_idle():
    tasks = [create_task(key, "features") for key in range(64)]
    dependencies = {task.key: [] for task in tasks}
    assert [len(batch_tasks(tasks, dependencies, thread_count)) for thread_count in (2, 64)] == [13, 64]


@pytest.mark.parametrize("seed", range(10))
def test_split_independent_tasks_splits_where_no_dependency_crosses(seed):
    rng = np.random.default_rng(seed)
    tasks = [create_task(key, "functional_maps") for key in range(100)]
    dependency_keys = [key - rng.integers(1, 6, rng.integers(2)) for key in range(100)]
    segments = split_independent_tasks(
        tasks, {task.key: list(map(str, keys)) for task, keys in zip(tasks, dependency_keys, strict=True)}
    )
    expected_starts = [
        start
        for start in range(100)
        if not any(0 <= key < start for keys in dependency_keys[start:] for key in keys)
    ]
    assert [int(segment[0].key) for segment in segments] == expected_starts
    assert [task for segment in segments for task in segment] == tasks
