"""Public functions that run the pipeline."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from toolz import juxt

from cosegment.core.docstrings import inherit_parameter_docs
from cosegment.core.errors import CosegmentError, format_option
from cosegment.inputs.class_matching import assign_class_identities
from cosegment.inputs.correction_matching import reconcile_corrections
from cosegment.inputs.corrections import apply_corrections
from cosegment.inputs.interrupted_run import record_replaced_run
from cosegment.inputs.job_builder import RunDestination, build_image_job, build_video_job
from cosegment.inputs.missing_images import skip_missing_images
from cosegment.inputs.options import (
    AnnotationSource,
    ClassMergeOption,
    ClusterOptions,
    DaskClient,
    EmptyMaskPolicy,
    ImageCollection,
    Options,
)
from cosegment.inputs.path_conflicts import validate_annotations_not_moved
from cosegment.inputs.result_corrections import apply_corrections_to_result
from cosegment.output.diagnostics import describe_empty_results
from cosegment.output.manifest import DEFAULT_STORE_NAME, Manifest
from cosegment.output.relocation import relocate_run
from cosegment.output.terminal import ProgressCallback, escape_control_characters, report_progress
from cosegment.output.writer import OutputWriter, check_writable, try_load_manifest
from cosegment.pipeline.job import DeviceOption, Job, JobResult
from cosegment.pipeline.runtime import run_registry
from cosegment.pipeline.runtime.executor import execute_job
from cosegment.result import Result
from cosegment.storage.filesystem.files import PathLike
from cosegment.storage.filesystem.retry import to_absolute_url
from cosegment.storage.output.directory import OutputDirectory

logger = logging.getLogger("cosegment")

_ANNOTATION_TYPE_BY_OPTION = {"masks": "mask", "boxes": "boxes", "scribbles": "scribbles"}


def segment(
    photos: ImageCollection,
    out: PathLike | None = None,
    *,
    masks: AnnotationSource | None = None,
    boxes: AnnotationSource | None = None,
    scribbles: AnnotationSource | None = None,
    label: str | int | None = None,
    merge_classes: ClassMergeOption | None = None,
    objects: int | None = None,
    empty_masks: EmptyMaskPolicy | None = None,
    scribble_colors: str | None = None,
    channels: str | int | Sequence[int] | None = None,
    groups: bool = False,
    preset: str = "balanced",
    settings: Mapping[str, object] | None = None,
    model: PathLike | None = None,
    weights: PathLike | None = None,
    device: DeviceOption = "auto",
    store: PathLike | None = None,
    workers: int | None = None,
    scheduler: PathLike | None = None,
    client: DaskClient | None = None,
    wait_for_workers: int | None = None,
    tls_ca_file: PathLike | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    progress: bool | ProgressCallback = False,
) -> Result:
    """Segment the foreground object that a set of images has in common.

    Parameters
    ----------
    photos : path, URL, sequence or mapping
        Input images. Their form determines their names in the result:

        - A directory, a file or an fsspec URL: the paths within it, without extensions.
        - A list of paths: the paths from their common directory.
        - A list of arrays or Pillow images (RGB, grayscale, RGBA or more channels): "0", "1" and so on.
        - A mapping from names to paths, arrays or Pillow images: its keys.
    out : path, optional
        Output directory for the masks, the report and run.json. A second call reuses the results of the
        first, and applies the corrections in the directory. With neither `out` nor `store`, nothing is kept
        on disk.
    masks : path, URL, sequence or mapping, optional
        Segmentation masks for some images: a directory, file or URL; a mapping from image names to arrays
        or paths; or a list in the order of the images, with None for an image without an annotation.
    boxes : path, URL, sequence or mapping, optional
        Annotation files with bounding boxes for some or all images, in the same forms as `masks`.
    scribbles : path, URL, sequence or mapping, optional
        Foreground and background strokes for some images, in the same forms as `masks`. In an array of
        shape (H, W), 1 is foreground, 2 is background and 0 is unknown.
    label : str or int, optional
        The one annotated class to segment, by name, number or color. "all" merges all classes into one.
    merge_classes : mapping, optional
        The annotated classes to merge into each new class, by name, number or color, such as
        ``{"top": ["shirt", "coat"]}``. Those of "background" are dropped, and "*" stands for all others.
    objects : int, optional
        Number of classes to discover without annotations, from 1 to 254. Excludes `masks`, `boxes` and
        `scribbles`.
    empty_masks : {"absent", "unlabelled"}, optional
        Whether an empty mask means that the object is absent, or that the image is not annotated yet.
    scribble_colors : str, optional
        Colors of the foreground and background strokes. The default is "green,red".
    channels : int, str or sequence of int, optional
        One channel, or up to three to use as red, green and blue, counted from 1, such as (3, 2, 1).
    groups : bool, default False
        Treat each subdirectory, or each prefix of a name such as "cows/01", as a separate class.
    preset : str, default "balanced"
        Named set of settings: "balanced", "fast", "best", "classic" (which downloads no weights),
        "paper-maps" or "paper-walker".
    settings : mapping, optional
        Overrides of the preset's settings, such as ``{"all_present": True}``.
    model : path, optional
        Output directory or model.zarr of an earlier run. It is used for inference, and no model is fitted.
    weights : path, optional
        Directory with the backbone's weight files, used instead of the download.
    device : {"auto", "cpu", "gpu"}, default "auto"
        Compute device. "auto" uses a GPU if there is one.
    store : path or URL, optional
        Zarr store for intermediate results, which every worker must be able to reach. The default is
        store.zarr in the output directory.
    workers : int, optional
        Number of workers in the local cluster. The default is one for each core. Excludes `scheduler` and
        `client`.
    scheduler : str or path, optional
        Address or scheduler file of a Dask scheduler.
    client : distributed.Client, optional
        Existing Dask client to run on. It stays open.
    wait_for_workers : int, optional
        Start once the cluster has this many workers.
    tls_ca_file : path, optional
        Certificate authority of the cluster. The default comes from Dask's configuration.
    tls_cert : path, optional
        TLS certificate of this client. The default comes from Dask's configuration.
    tls_key : path, optional
        Private key of this client. The default comes from Dask's configuration.
    progress : bool or callable, default False
        If True, show the dashboard URL and a progress bar for each stage. A callable is called with
        ``(stage, done, total)``, which counts tasks.

    Returns
    -------
    Result
        The masks, classes, instances and confidence of each image.

    Raises
    ------
    CosegmentError
        If an option or annotation is invalid, or no image can be read. Otherwise an unreadable image is
        skipped with a warning.

    Examples
    --------
    >>> result = cosegment.segment("photos", masks={"img_01": mask}, preset="fast")
    >>> result.masks["img_02"]  # Boolean array with the image's height and width.
    """
    options = Options.from_arguments(locals())
    return _build_and_run_job(build_image_job, photos, out, options)


@inherit_parameter_docs(segment)
def apply(
    model: PathLike,
    photos: ImageCollection,
    out: PathLike | None = None,
    *,
    label: str | int | None = None,
    channels: str | int | Sequence[int] | None = None,
    groups: bool = False,
    settings: Mapping[str, object] | None = None,
    weights: PathLike | None = None,
    device: DeviceOption = "auto",
    store: PathLike | None = None,
    workers: int | None = None,
    scheduler: PathLike | None = None,
    client: DaskClient | None = None,
    wait_for_workers: int | None = None,
    tls_ca_file: PathLike | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    progress: bool | ProgressCallback = False,
) -> Result:
    """Run inference on new images with the model of an earlier run.

    Each mask depends only on its own image and the model. The other parameters are as in `segment`.

    Parameters
    ----------
    model : path
        Output directory of the earlier run, or its model.zarr.
    label : str or int, optional
        The one class whose images are read from a PASCAL VOC tree. Requires `groups`.
    settings : mapping, optional
        Overrides of the model's settings. Only "all_present", "outliner", "outliner_size" and "references"
        can be changed.

    Returns
    -------
    Result
        The masks, classes, instances and confidence of each image.

    Raises
    ------
    CosegmentError
        If the model is missing or corrupt, an option is invalid, or no image can be read.
    """
    options = Options.from_arguments(locals())
    return _build_and_run_job(build_image_job, photos, out, options)


@inherit_parameter_docs(segment)
def segment_video(
    clip: ImageCollection,
    out: PathLike | None = None,
    *,
    masks: AnnotationSource | None = None,
    boxes: AnnotationSource | None = None,
    scribbles: AnnotationSource | None = None,
    label: str | int | None = None,
    merge_classes: ClassMergeOption | None = None,
    objects: int | None = None,
    empty_masks: EmptyMaskPolicy | None = None,
    scribble_colors: str | None = None,
    channels: str | int | Sequence[int] | None = None,
    groups: bool = False,
    preset: str = "balanced",
    settings: Mapping[str, object] | None = None,
    model: PathLike | None = None,
    weights: PathLike | None = None,
    device: DeviceOption = "auto",
    store: PathLike | None = None,
    workers: int | None = None,
    scheduler: PathLike | None = None,
    client: DaskClient | None = None,
    wait_for_workers: int | None = None,
    tls_ca_file: PathLike | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    progress: bool | ProgressCallback = False,
) -> Result:
    """Segment the foreground object in every frame of a video.

    The output directory also receives overlay.mp4. The other parameters are as in `segment`.

    Parameters
    ----------
    clip : path, URL, sequence or mapping
        A video file, whose frames are named "00000", "00001" and so on, or frames in any form that
        `segment` accepts for `photos`.
    groups : bool, default False
        Not supported for video. It must be False.
    model : None
        Not supported for video. Pass the frames to `apply` instead.

    Returns
    -------
    Result
        The masks, classes, instances and confidence of each frame.

    Raises
    ------
    CosegmentError
        If an option or annotation is invalid, or the video cannot be read.
    """
    options = Options.from_arguments(locals())
    if options.model is not None:
        raise CosegmentError(
            f"{format_option('model')} is not supported for video. Apply the model to the frames as images."
        )
    if options.groups:
        raise CosegmentError(
            f"{format_option('groups')} is not supported for video. Run each video separately."
        )
    if "histogram" in options.settings and options.resolve_settings().video.chain_weight:
        raise CosegmentError(
            "The setting histogram cannot be combined with chain_weight, which couples the histograms too."
        )
    return _build_and_run_job(build_video_job, clip, out, options)


@inherit_parameter_docs(segment)
def rerun(
    out: PathLike,
    *,
    workers: int | None = None,
    scheduler: PathLike | None = None,
    client: DaskClient | None = None,
    wait_for_workers: int | None = None,
    tls_ca_file: PathLike | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    progress: bool | ProgressCallback = False,
) -> Result:
    """Repeat the run in an output directory, with the corrections that the directory now holds.

    The other parameters are as in `segment`.

    Parameters
    ----------
    out : path
        Output directory of a finished run.

    Returns
    -------
    Result
        The result of the repeated run.

    Raises
    ------
    CosegmentError
        If `out` holds no finished run, or its store is missing.
    """
    cluster_options = ClusterOptions.from_arguments(locals())
    output_directory = OutputDirectory(out)
    with output_directory.lock(create=False):
        job = Manifest.load(output_directory.path).load_job(output_directory.path)
        with run_registry.acquire_store_lease(job.store_url):
            return _run_job(skip_missing_images(job), output_directory, cluster_options)


@inherit_parameter_docs(segment)
def submit(
    photos: ImageCollection,
    *,
    masks: AnnotationSource | None = None,
    boxes: AnnotationSource | None = None,
    scribbles: AnnotationSource | None = None,
    label: str | int | None = None,
    merge_classes: ClassMergeOption | None = None,
    objects: int | None = None,
    empty_masks: EmptyMaskPolicy | None = None,
    scribble_colors: str | None = None,
    channels: str | int | Sequence[int] | None = None,
    groups: bool = False,
    preset: str = "balanced",
    settings: Mapping[str, object] | None = None,
    model: PathLike | None = None,
    weights: PathLike | None = None,
    device: DeviceOption = "auto",
    store: PathLike | None = None,
    workers: int | None = None,
    scheduler: PathLike | None = None,
    client: DaskClient | None = None,
    wait_for_workers: int | None = None,
    tls_ca_file: PathLike | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    progress: bool | ProgressCallback = False,
) -> str:
    """Submit a run to a Dask cluster, where it continues without this process.

    Pass `scheduler` or `client`. Follow the run with `status` or `wait`, and retrieve it with `fetch`. The
    other parameters are as in `segment`.

    Parameters
    ----------
    store : path or URL
        Zarr store for the run and its results, which every worker must be able to reach. Required.

    Returns
    -------
    str
        The run ID, returned once the cluster holds the run.

    Raises
    ------
    CosegmentError
        If `store` is missing, an option or annotation is invalid, or the cluster cannot be reached.
    """
    options = Options.from_arguments(locals())
    from cosegment.pipeline.runtime.submit import submit_job

    if options.store is None:
        raise CosegmentError(
            f"A submitted run requires {format_option('store')}: a path or URL that every worker can reach."
        )
    with RunDestination(to_absolute_url(options.store), None) as destination:
        job = build_image_job(photos, options, destination)
        with (
            report_progress(options.progress) as callbacks,
            options.open_cluster(callbacks.on_start) as cluster,
        ):
            return submit_job(job, cluster)


def fetch(store: PathLike, run: str | None = None, out: PathLike | None = None) -> Result:
    """Load the result of a finished run from a store.

    Parameters
    ----------
    store : path or URL
        Zarr store that holds the run.
    run : str, optional
        Run ID. The default is the store's newest run or, if that has failed or was cancelled or killed, the
        last finished run with the same source of images.
    out : path, optional
        Output directory to write. Each correction that it holds is applied to its own image.

    Returns
    -------
    Result
        The masks, classes, instances and confidence of each image.

    Raises
    ------
    CosegmentError
        If the store has no such run, or the run has not finished.
    """
    job, job_result = run_registry.load_finished_job(to_absolute_url(store), run)
    if out is None:
        return _finalize_result(job, job_result, None)
    output_directory = OutputDirectory(out)
    with output_directory.lock():
        job, job_result = relocate_run(job, job_result, output_directory.path)
        _prepare_output_directory(output_directory, job)
        job = assign_class_identities(job, output_directory, job_result.images)
        corrected_result = apply_corrections_to_result(job, job_result, output_directory.path)
        return _finalize_result(job, corrected_result, OutputWriter(output_directory, job))


def _build_and_run_job(
    build_job: Callable[[ImageCollection, Options, RunDestination], Job],
    source: ImageCollection,
    output_path: PathLike | None,
    options: Options,
) -> Result:
    """Build a job and run it. Without `output_path`, the default store is in a temporary directory."""
    output_directory = None if output_path is None else OutputDirectory(output_path)
    with ExitStack() as stack:
        if output_directory:
            store_parent = output_directory.path
        else:
            store_parent = Path(stack.enter_context(TemporaryDirectory(prefix="cosegment-")))
        store_url = to_absolute_url(options.store or store_parent / DEFAULT_STORE_NAME)
        with RunDestination(store_url, output_directory) as destination:
            job = build_job(source, options, destination)
            return _run_job(job, output_directory, options)


def _run_job(job: Job, output_directory: OutputDirectory | None, options: ClusterOptions) -> Result:
    """Execute `job` with the corrections in `output_directory`, and write the results there."""
    from cosegment.pipeline.graph.builder import resolve_job_weights

    resolve_job_weights(job)  # A download has its own progress bar, which those of the stages would hide.
    writer = None
    if output_directory:
        _prepare_output_directory(output_directory, job)
        job = assign_class_identities(job, output_directory)
        job = apply_corrections(job, output_directory.path)
        writer = OutputWriter(output_directory, job)
    on_results = writer.write_partial_results if writer else None
    with report_progress(options.progress) as callbacks, options.open_cluster(callbacks.on_start) as cluster:
        on_progress = juxt(callbacks.on_progress, cluster.update_progress)
        job_result = execute_job(job, cluster, on_progress, on_results=on_results, skip_deleted_images=True)
    return _finalize_result(job, job_result, writer)


def _prepare_output_directory(output_directory: OutputDirectory, job: Job) -> None:
    """Check that `job` can replace the directory's current run, and match its corrections to the images."""
    check_writable(output_directory, job)
    record_replaced_run(output_directory)
    if reconcile_corrections(job, output_directory).has_moved_files:
        validate_annotations_not_moved([job.request.masks, job.request.scribbles], output_directory)
    _warn_about_dropped_annotations(output_directory, job)


def _warn_about_dropped_annotations(output_directory: OutputDirectory, job: Job) -> None:
    """Log each annotation option that the directory's previous run had and `job` lacks."""
    previous_manifest = try_load_manifest(output_directory)
    if previous_manifest is None:
        return
    annotation_types = {entry.input_annotation.type for entry in job.entries}
    for option, annotation_type in _ANNOTATION_TYPE_BY_OPTION.items():
        previous_path = getattr(previous_manifest.request, option)
        if previous_path and annotation_type not in annotation_types and not getattr(job.request, option):
            logger.warning(
                "The last run into %s had %s. This one does not.",
                output_directory.path,
                format_option(option, previous_path),
            )


def _finalize_result(job: Job, job_result: JobResult, writer: OutputWriter | None) -> Result:
    """Log the run's warnings, complete the output directory if there is one, and build the `Result`."""
    skip_reasons = [image.skipped for image in job_result.images if image.skipped]
    if len(skip_reasons) == len(job_result.images):
        raise CosegmentError(f"No image could be read. {skip_reasons[0]}")
    for reason in skip_reasons:
        logger.warning("Skipped %s", escape_control_characters(reason))
    for message in describe_empty_results(job, job_result):
        logger.warning("%s", escape_control_characters(message))
    for group in job_result.mixed_groups:
        logger.warning(
            "The images%s contain several object classes, or have none in common, so every mask has low "
            "confidence. Set %s to the number of classes, or annotate the class to segment.",
            escape_control_characters(f" in {group}") if group else "",
            format_option("objects"),
        )
    if writer is None:
        return Result.from_job_result(job, job_result, None)
    named_job = writer.finalize_output(job_result)
    return Result.from_job_result(named_job, job_result, writer.output_directory.path)
