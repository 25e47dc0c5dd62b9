"""Execution of a job: decode the images, run one graph for all groups, then stream the remaining images."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from toolz import concat

from cosegment.core.errors import CosegmentError
from cosegment.pipeline.graph.grouping import ImageGroup, build_image_groups
from cosegment.pipeline.inputs import upload_local_images
from cosegment.pipeline.job import ImageResult, Job, JobEntry, JobResult, ModelRecord
from cosegment.pipeline.runtime.cluster import Cluster
from cosegment.pipeline.runtime.device_placement import (
    DevicePlacement,
    NoGpuWorkerError,
    select_cluster_devices,
    select_local_devices,
)
from cosegment.pipeline.runtime.gpu_pool import get_gpu_pool
from cosegment.pipeline.runtime.result_collector import CompletedMask, ResultCollector
from cosegment.pipeline.runtime.run_registry import RunRecorder
from cosegment.pipeline.runtime.worker import RunContext, TaskStats
from cosegment.pipeline.stage import Graph, Task
from cosegment.pipeline.stages.decode import DecodeResult, add_decode_tasks
from cosegment.storage.filesystem.retry import map_requests
from cosegment.storage.store.serialization import Ref
from cosegment.storage.store.store import CorruptRecordError, Store

if TYPE_CHECKING:
    from distributed import Client

    from cosegment.pipeline.graph.plan import GroupPlan
    from cosegment.pipeline.stages.prescan import ImageScan

type ProgressCallback = Callable[[str, int, int], None]  # Stage name, completed tasks and total tasks.
type ResultCallback = Callable[[Sequence[ImageResult]], None]

# One attempt repairs all existing corruption. The limit ends a run on a store that keeps failing.
MAX_REPAIR_ATTEMPTS = 3


def execute_job(
    job: Job,
    cluster: Cluster,
    on_progress: ProgressCallback | None = None,
    run_id: str | None = None,
    on_results: ResultCallback | None = None,
    skip_deleted_images: bool = False,
) -> JobResult:
    """Compute the records of a job that its store lacks.

    Parameters
    ----------
    job : Job
        The job to run.
    cluster : Cluster
        Started only if there is a task to compute.
    on_progress : callable, optional
        Receives a stage's name with its completed and total task counts.
    run_id : str, optional
        ID of a registered run to continue. By default, a new run is registered.
    on_results : callable, optional
        If images are streamed, receives the results that already exist, then each new batch.
    skip_deleted_images : bool, default False
        Skip an image of a streamed group whose file is deleted during the run, instead of failing.

    Returns
    -------
    JobResult
        The result, which is also saved in the store.
    """
    if job.device == "gpu" and cluster.is_local:
        select_local_devices(job.device)  # Fails before a run is registered.
    with RunRecorder.from_job(job, run_id).keep_alive() as recorder, ExitStack() as exit_stack:
        executor = _JobExecutor(
            job, cluster, recorder, exit_stack, on_progress, on_results, skip_deleted_images
        )
        result = executor.run_job()
        recorder.record_result(result)
        return result


def _ignore_event(_: object) -> None:
    """Do nothing. This is the default for optional callbacks."""


class _JobExecutor:
    """The state of one `execute_job` call, over all of its attempts."""

    def __init__(
        self,
        job: Job,
        cluster: Cluster,
        recorder: RunRecorder,
        exit_stack: ExitStack,
        on_progress: ProgressCallback | None,
        on_results: ResultCallback | None,
        skip_deleted_images: bool,
    ) -> None:
        self.job = job
        self.cluster = cluster
        self.recorder = recorder
        self.exit_stack = exit_stack
        self.on_progress = on_progress
        self.on_results = on_results or _ignore_event
        self.skip_deleted_images = skip_deleted_images
        self.streamed_scans: dict[int, ImageScan] | None = None  # By entry index, once they are selected.
        self.image_results: Sequence[ImageResult] = ()  # As far as they are collected.
        self.stage_names: dict[str, str] = {}  # By task key.
        self.task_stats: dict[str, TaskStats] = {}  # By task key, for the tasks that were computed.
        self.is_cluster_prepared = False
        self.placement: DevicePlacement | None = None

    def run_job(self) -> JobResult:
        """Run the job. After a corrupt or missing record, retry with verification of every record."""
        for attempt in range(MAX_REPAIR_ATTEMPTS):
            try:
                return self._run_attempt(verify=attempt > 0)
            except CorruptRecordError:
                continue
        return self._run_attempt(verify=True)

    def _run_attempt(self, verify: bool) -> JobResult:
        """Run all graphs, and resume without any images that have been deleted meanwhile."""
        self.streamed_scans = None
        while True:
            try:
                return self._run_graphs(verify)
            except CosegmentError:
                if not (self.skip_deleted_images and self._skip_deleted_entries()):
                    raise

    def _skip_deleted_entries(self) -> bool:
        """Skip the deleted images of streamed groups that have no mask yet. Return whether there were any.

        The other images are not selected again, so the model changes only if a reference was deleted.
        """
        groups = self.job.get_streamed_groups()
        segmented_names = {image.name for image in self.image_results if image.mask}
        entries = list(self.job.entries)
        for index, entry in enumerate(entries):
            if entry.group in groups and entry.name not in segmented_names and _is_file_deleted(entry):
                entries[index] = replace(entry, skip_reason=f"{entry.source_path}: deleted during the run")
                if self.streamed_scans:
                    self.streamed_scans.pop(index, None)
        has_deleted_entries = tuple(entries) != self.job.entries
        self.job = replace(self.job, entries=tuple(entries))
        return has_deleted_entries

    def _run_graphs(self, verify: bool) -> JobResult:
        """Run the scan, decode, group and streaming graphs in turn."""
        store = Store(self.job.store_url).start_session()
        context = RunContext(self.recorder.run_id, store, version("cosegment"), verify)
        job = self.job if self.cluster.is_local else upload_local_images(self.job, verify)

        if self.streamed_scans is None:
            self.streamed_scans = self._scan_large_groups(job, context)
        decode_graph = Graph(store)
        decode_refs = add_decode_tasks(decode_graph, job, self.streamed_scans)
        self._run_graph(decode_graph, context)
        decode_results = map_requests(
            store.url, lambda ref: ref.load() if ref else DecodeResult(None), decode_refs
        )
        collector = ResultCollector(job, decode_results, self.streamed_scans)
        self.image_results = collector.images

        from cosegment.pipeline.graph.builder import build_group_graph

        graph = Graph(store)
        group_plans = [
            (group, build_group_graph(graph, group, job))
            for group in build_image_groups(job, collector.images, store)
        ]
        self._run_graph(graph, context)
        for group, plan in group_plans:
            collector.collect_masks(zip(group.entry_indices, plan.masks, strict=True))
            # The output writer needs these shards. Load them now, while corruption can still be repaired.
            reused_shards = [shard for shard in plan.model_shards if shard.key not in self.task_stats]
            map_requests(store.url, _check_record, reused_shards, is_cpu_bound=True)

        streamed_groups = build_image_groups(job, collector.images, store, streamed=True)
        if streamed_groups:
            reference_plans = {group.name: plan for group, plan in group_plans}
            self._stream_images(job, context, streamed_groups, reference_plans, collector)
        collector.rank_suggestions(group_plans, streamed_groups)
        return self._build_result(tuple(collector.images), group_plans)

    def _scan_large_groups(self, job: Job, context: RunContext) -> dict[int, ImageScan]:
        """Scan the images of large groups, and return the scans of those to stream by entry index."""
        groups = job.get_streamed_groups()
        if not groups:
            return {}
        from cosegment.pipeline.graph.streaming import add_scan_tasks, select_streamed_entries

        graph = Graph(context.store)
        scan_refs = add_scan_tasks(graph, job, groups)
        self._run_graph(graph, context)
        scans = map_requests(job.store_url, Ref.load, scan_refs.values())
        valid_scans = {index: scan for index, scan in zip(scan_refs, scans, strict=True) if scan}
        return select_streamed_entries(job, valid_scans)

    def _stream_images(
        self,
        job: Job,
        context: RunContext,
        groups: list[ImageGroup],
        reference_plans: dict[str, GroupPlan],
        collector: ResultCollector,
    ) -> None:
        """Segment each streamed image with its group's model, and report masks as they complete."""
        from cosegment.pipeline.graph.streaming import StreamingPlan, segment_streamed_image

        graph = Graph(context.store)
        masks_by_key: dict[str, list[CompletedMask]] = defaultdict(list)
        for group in groups:
            plan = StreamingPlan.from_job(job, group.name, reference_plans.get(group.name), graph.store)
            for image, entry_indices in zip(group.images, group.entry_indices, strict=True):
                mask = graph.add_task(segment_streamed_image, image.original, plan)
                masks_by_key[mask.key].append((entry_indices, mask))
        unreported_results = [result for result in collector.images if result.mask]

        def report_results(keys: Iterable[str]) -> None:
            new_results = collector.collect_masks(concat(masks_by_key[key] for key in keys))
            self.on_results([*unreported_results, *new_results])
            unreported_results.clear()

        self._run_graph(graph, context, report_results)
        collector.collect_masks(concat(masks_by_key.values()))

    def _build_result(
        self, images: tuple[ImageResult, ...], group_plans: list[tuple[ImageGroup, GroupPlan]]
    ) -> JobResult:
        """Combine the image results with statistics by stage and summaries by group."""
        from cosegment.pipeline.graph.builder import resolve_backbone_weights

        stage_seconds: dict[str, float] = defaultdict(float)
        reused_counts: Counter[str] = Counter()
        stage_devices: dict[str, set[str]] = defaultdict(set)
        for key, stage in self.stage_names.items():
            stats = self.task_stats.get(key)
            stage_seconds[stage] += stats.seconds if stats else 0
            reused_counts[stage] += stats is None
            if stats:
                stage_devices[stage].add(stats.device)

        weights = resolve_backbone_weights(self.job)
        weights_digest = weights.digest if weights else None
        models = {}
        for group, plan in group_plans:
            if plan.model_shards:
                shard_keys = tuple(shard.key for shard in plan.model_shards)
                entry_indices = tuple(map(tuple, group.entry_indices))
                models[group.name] = ModelRecord(shard_keys, entry_indices, weights_digest)
        summaries = {group.name: plan.summary.load() for group, plan in group_plans}
        return JobResult(
            run_id=self.recorder.run_id,
            images=images,
            stage_seconds=dict(stage_seconds),
            reused_task_counts=dict(reused_counts),
            walk_metrics={name: summary.walk_metrics for name, summary in summaries.items()},
            stage_devices={stage: tuple(sorted(names)) for stage, names in stage_devices.items()},
            gpu_fallback_reason=self.placement.fallback_reason if self.placement else None,
            models=models,
            mixed_groups=tuple(name for name, summary in summaries.items() if summary.is_mixed),
            groups_without_object=tuple(
                group.name
                for group, plan in group_plans
                if plan.pixel_fit
                and plan.pixel_fit.load().has_no_object
                and not self.job.settings.all_present
            ),
            validation=tuple(
                row for group, plan in group_plans for row in plan.load_validation(group.name, self.job)
            ),
        )

    def _run_graph(
        self, graph: Graph, context: RunContext, on_complete: Callable[[Iterable[str]], None] = _ignore_event
    ) -> None:
        """Run the tasks whose records are missing.

        If there are any, `on_complete` receives the keys of the stored tasks, then of each finished batch.
        """
        self.recorder.retain_records(graph.tasks)
        self.stage_names |= {key: task.stage.name for key, task in graph.tasks.items()}
        tasks = list(graph.tasks.values()) if context.verify else _find_pending_tasks(graph)
        total_counts = Counter(task.stage.name for task in graph.tasks.values())
        completed_counts = total_counts - Counter(task.stage.name for task in tasks)
        for stage, total_count in total_counts.items():
            self._report_progress(stage, completed_counts[stage], total_count)
        if not tasks:
            return
        on_complete(graph.tasks.keys() - {task.key for task in tasks})

        if self.cluster.is_local and self.job.device != "cpu":
            get_gpu_pool()  # CUDA initializes in the background while Dask starts and images are decoded.

        from cosegment.pipeline.runtime.scheduler import run_tasks, translate_connection_errors

        client = self.cluster.get_client()
        try:
            with translate_connection_errors(client):
                self._prepare_cluster(client, context)
                supports_gpu = any(task.stage.supports_gpu for task in tasks)
                placement = self._select_devices(client) if supports_gpu else DevicePlacement()
                with closing(run_tasks(client, context, tasks, graph.dependencies, placement)) as batches:
                    for batch in batches:
                        self.recorder.raise_if_cancelled()
                        self.task_stats |= {task.key: stats for task, stats in batch if stats is not None}
                        for stage, count in Counter(task.stage.name for task, _ in batch).items():
                            completed_counts[stage] += count
                            self._report_progress(stage, completed_counts[stage], total_counts[stage])
                        on_complete(task.key for task, _ in batch)
        except NoGpuWorkerError:
            if self.job.device == "gpu":
                raise
            self.placement = DevicePlacement(fallback_reason="every worker with one has left")
            self.placement.log_selection()
            self._run_graph(graph, context, on_complete)

    def _select_devices(self, client: Client) -> DevicePlacement:
        """Select and log the devices on the first call, and return that selection."""
        if self.placement is None:
            if self.cluster.is_local:
                self.placement = select_local_devices(self.job.device)
            else:
                self.placement = select_cluster_devices(client, self.job.device)
            self.placement.log_selection()
        return self.placement

    def _prepare_cluster(self, client: Client, context: RunContext) -> None:
        """Before the first task, open the run's Dask span and validate any remote workers."""
        from distributed import span

        from cosegment.pipeline.runtime.scheduler import check_workers

        if self.is_cluster_prepared:
            return
        self.exit_stack.enter_context(span(f"cosegment {self.recorder.run_id}"))
        if not self.cluster.is_local:
            check_workers(client, context)
            self._select_devices(client)
        self.is_cluster_prepared = True

    def _report_progress(self, stage: str, completed_count: int, total_count: int) -> None:
        """Pass a stage's task counts to the run's status and to the progress callback."""
        self.recorder.update_progress(stage, completed_count, total_count)
        if self.on_progress:
            self.on_progress(stage, completed_count, total_count)


def _is_file_deleted(entry: JobEntry) -> bool:
    """Return whether an entry's local file is missing, but not its directory, as with an unmounted disk."""
    if entry.is_stored or entry.skip_reason:
        return False
    path = Path(entry.source_path)
    return path.is_absolute() and path.parent.is_dir() and not path.exists()


def _check_record[T](ref: Ref[T]) -> None:
    """Load and discard a record, which raises `CorruptRecordError` if it is corrupt."""
    ref.load()


def _find_pending_tasks(graph: Graph) -> list[Task]:
    """Return the tasks that lack a record, and all tasks that depend on them.

    A dependent task with a record does no work, but it makes later tasks wait for the records it refers to.
    """
    stored_flags = map_requests(graph.store.url, graph.store.has_record, graph.tasks)
    pending_tasks: dict[str, Task] = {}
    for (key, task), is_stored in zip(graph.tasks.items(), stored_flags, strict=True):
        if not is_stored or any(dependency in pending_tasks for dependency in graph.dependencies[key]):
            pending_tasks[key] = task
    return list(pending_tasks.values())
