"""Construction of the task graph for one group of images."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched

from cosegment.pipeline.graph import video_builder
from cosegment.pipeline.graph.classifier_builder import ClassifierGraphBuilder
from cosegment.pipeline.graph.grouping import ImageGroup
from cosegment.pipeline.graph.plan import GroupPlan
from cosegment.pipeline.job import Job
from cosegment.pipeline.records import ImageInput, MaskRecord, OriginalImage, WorkingImage
from cosegment.pipeline.stage import Graph
from cosegment.pipeline.stages import (
    box_prompts,
    classic_features,
    features,
    functional_maps,
    instances,
    model,
    model_serialization,
    pixel_inference,
    pixel_training,
    random_walker,
    sam2,
    video,
)
from cosegment.pipeline.stages.functional_maps import ImageGraphRecord, LatentBasisRecord, MapBatchRefs
from cosegment.pipeline.stages.instances import InstanceExtractor
from cosegment.pipeline.stages.model import FitResult, MapNetworkRefs
from cosegment.pipeline.stages.pixel_tiles import MapResult, TileSource
from cosegment.pipeline.stages.pixel_training import PixelFit
from cosegment.pipeline.stages.random_walker import PriorInputs, WalkResult
from cosegment.pipeline.stages.sam2 import Sam2Input
from cosegment.storage.models.model_zarr import SerializedModel
from cosegment.storage.models.weights import SAM2_MODEL_ID, SAM2_SUBDIRECTORY, PretrainedWeights
from cosegment.storage.store.serialization import Ref
from cosegment.tasks.features.codebook import MAX_CODEBOOK_IMAGES, Codebook, FunctionalSpace
from cosegment.tasks.features.feature_map import FeatureMap
from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.numerics.arrays import sample_indices
from cosegment.tasks.supervision.annotations import AnnotatedImage

# One task solves the outgoing maps of this many images, so that its work far exceeds its overhead.
IMAGES_PER_MAP_BATCH = 8
MAP_BATCHES_PER_SHARD = 4  # Map batches in each record of the serialized model.
# Upper bound of `least_zoom` for video: compared with an annotated frame, a crop helps at a lower zoom.
VIDEO_MIN_ZOOM_CAP = 1.5

type SpaceRefs = tuple[Ref[FunctionalSpace], ...]


def build_group_graph(graph: Graph, group: ImageGroup, job: Job) -> GroupPlan:
    """Add all tasks that segment one group.

    Annotations enter after the functional maps, so that changing them reuses all earlier records.

    Parameters
    ----------
    graph : Graph
        Receives the tasks.
    group : ImageGroup
        Images to segment.
    job : Job
        Supplies the settings, the classes and, for inference, the model.

    Returns
    -------
    GroupPlan
        References to the group's results.
    """
    builder = _GroupGraphBuilder(graph, group, job)
    if job.settings.random_walker.pixel_stage == "strokes":
        return builder.add_pixel_tasks([], None)
    builder.add_feature_tasks()
    if job.model_keys:
        return builder.add_inference_tasks(job.model_keys[group.name])
    return builder.add_training_tasks()


def resolve_backbone_weights(job: Job) -> PretrainedWeights | None:
    """Return the weights of the job's backbone, or None if it uses classic features."""
    backbone = job.settings.encoder.backbone
    if backbone == "none":
        return None
    return PretrainedWeights.resolve(f"facebook/{backbone}", job.weights_directory)


def resolve_sam2_weights(job: Job) -> PretrainedWeights | None:
    """Return the weights of SAM 2, or None if the job does not use it."""
    if job.settings.outliner == "none":
        return None
    directory = job.weights_directory and f"{job.weights_directory}/{SAM2_SUBDIRECTORY}"
    return PretrainedWeights.resolve(SAM2_MODEL_ID, directory)


def resolve_job_weights(job: Job) -> tuple[PretrainedWeights, ...]:
    """Return the weights of each network that the job uses, and download any that are missing."""
    return tuple(filter(None, (resolve_backbone_weights(job), resolve_sam2_weights(job))))


def add_sam2_embedding_task(graph: Graph, image: OriginalImage, job: Job) -> Sam2Input | None:
    """Add the task that encodes `image` with SAM 2, or return None if the job does not use SAM 2."""
    weights = resolve_sam2_weights(job)
    if not weights:
        return None
    settings = job.settings
    embedding = graph.add_task(
        sam2.compute_embedding, image, weights, settings.outliner_size, settings.encoder.quantised
    )
    return Sam2Input(embedding, weights)


class _GroupGraphBuilder:
    """The steps of `build_group_graph`, and the references that they share."""

    def __init__(self, graph: Graph, group: ImageGroup, job: Job) -> None:
        self.graph = graph
        self.job = job
        self.settings = job.settings
        self.class_ids = tuple(job.get_class_names(group.name))
        self.backbone_weights = resolve_backbone_weights(job)
        self.images = [
            self._add_box_tasks(image) if image.annotation.has_boxes else image for image in group.images
        ]
        self.working_images = [image.working_image for image in group.images]
        self.flows = video_builder.add_flow_tasks(graph, self.working_images, job)
        self.feature_maps: list[Ref[FeatureMap]] = []
        self.regions: tuple[Ref[RegionGraph], ...] = ()
        self.pixel_counts = group.pixel_counts or (0,) * len(group.images)
        self.classifier_builder: ClassifierGraphBuilder | None = None

    def add_feature_tasks(self) -> None:
        """Add the feature map and the region graph of every image."""
        # The codebook's sample is scheduled first, so that the other images need not wait for the codebook.
        for index in sample_indices(len(self.working_images), MAX_CODEBOOK_IMAGES):
            self._add_region_tasks(self.working_images[index])
        feature_maps, self.regions = zip(*map(self._add_region_tasks, self.working_images), strict=True)
        self.feature_maps = list(feature_maps)

        settings = self.settings
        weights = self.backbone_weights
        has_prior = settings.random_walker.pixel_stage == "prior"
        if settings.pixel_classifier and weights and has_prior and not self.job.is_video:
            sources = [
                TileSource(image, feature_map, weights, settings.encoder)
                for image, feature_map in zip(self.images, feature_maps, strict=True)
            ]
            self.classifier_builder = ClassifierGraphBuilder(self.graph, sources, self.class_ids, settings)

    def add_inference_tasks(self, model_key: str) -> GroupPlan:
        """Add the tasks that segment each image with a stored model."""
        model_ref = self.graph.store.get_ref(model_key)
        spaces = self._add_probe_tasks(self.graph.add_task(model.extract_model_codebook, model_ref))
        fit_results = [
            self.graph.add_task(model.predict_image, model_ref, regions, space, self.settings)
            for regions, space in zip(self.regions, spaces, strict=True)
        ]
        prior_inputs = self._add_prior_tasks([(fit_result, 0) for fit_result in fit_results])
        pixel_fit = None
        if self.classifier_builder:
            pixel_fit = self.graph.add_task(pixel_inference.extract_pixel_fit, model_ref)
        plan = self.add_pixel_tasks(prior_inputs, None, pixel_fit)
        return replace(plan, unsupervised_prior_inputs=prior_inputs, spaces=spaces, pixel_fit=pixel_fit)

    def add_training_tasks(self) -> GroupPlan:
        """Add the tasks that fit a model to the group and segment its images."""
        codebook = self._add_codebook_task()
        graph_record = self._add_image_graph_task(self._add_probe_tasks(codebook))
        motion_scores = None
        if self.job.is_video:
            motion_scores = video_builder.add_motion_score_tasks(self.graph, self.flows, self.regions)
        map_batches, latent = self._add_map_tasks(graph_record)
        map_network = MapNetworkRefs(codebook, self.regions, graph_record, map_batches, motion_scores)
        unsupervised_fit = self.graph.add_task(
            model.fit_foreground, map_network, self.settings.joint, self.settings.all_present
        )
        final_fit = self._add_supervised_fit_task(map_network, unsupervised_fit)

        # Crops from the unsupervised fit are reused when annotations change. In video, annotations often
        # select one of several objects, so the crops must depend on them.
        roi_fit = final_fit if self.job.is_video else unsupervised_fit
        prior_inputs = self._add_prior_tasks([(roi_fit, index) for index in range(len(self.images))])
        final_prior_inputs = [replace(inputs, fit_result=final_fit) for inputs in prior_inputs]
        pixel_fit = None
        if self.classifier_builder:
            add_fold_fit = partial(self._add_supervised_fit_task, map_network, unsupervised_fit)
            pixel_fit = self.classifier_builder.add_fit_tasks(
                final_prior_inputs, add_fold_fit, self._add_map_result
            )
        plan = self.add_pixel_tasks(final_prior_inputs, final_fit, pixel_fit)
        if pixel_fit:
            final_fit = self.graph.add_task(pixel_training.attach_pixel_model, final_fit, pixel_fit)
        return replace(
            plan,
            unsupervised_prior_inputs=[
                replace(inputs, fit_result=unsupervised_fit) for inputs in prior_inputs
            ],
            map_network=map_network,
            final_fit=final_fit,
            pixel_fit=pixel_fit,
            model_shards=self._add_serialization_tasks(map_network, latent, final_fit),
        )

    def add_pixel_tasks(
        self,
        prior_inputs: Sequence[PriorInputs],
        group_fit: Ref[FitResult] | None,
        pixel_fit: Ref[PixelFit] | None = None,
    ) -> GroupPlan:
        """Add the tasks from region scores to masks. `prior_inputs` is empty for a method without maps."""
        walks = self._add_walk_tasks(prior_inputs, group_fit)
        extractors = [
            self._create_instance_extractor(image, prior_inputs[index] if prior_inputs else None)
            for index, image in enumerate(self.images)
        ]
        if self.job.is_video:
            extractors = video_builder.add_tracking_task(self.graph, self.images, extractors)
        map_results = map(self._add_refinement_tasks, self.images, walks, extractors, strict=True)
        masks = tuple(
            self._add_mask_tasks(index, result, pixel_fit) for index, result in enumerate(map_results)
        )
        summary = self.graph.add_task(random_walker.summarize_group, walks, group_fit)
        return GroupPlan(masks, summary, extractors, prior_inputs, self.feature_maps)

    def _add_box_tasks(self, image: ImageInput) -> ImageInput:
        """Return `image` with its boxes converted to masks. Existing mask seeds are kept."""
        assert image.annotation.instances
        box_masks = self.graph.add_task(
            box_prompts.segment_boxes,
            image.original,
            image.annotation.instances,
            self.backbone_weights,
            self.settings.encoder,
            self.settings.random_walker,
            add_sam2_embedding_task(self.graph, image.original, self.job),
        )
        annotation = replace(image.annotation, instances=box_masks)
        if annotation.is_mask:
            return replace(image, annotation=annotation)
        seeds = self.graph.add_task(box_prompts.convert_box_masks_to_seeds, box_masks, annotation.seeds)
        return replace(image, annotation=replace(annotation, type="boxes", seeds=seeds))

    def _add_region_tasks(self, image: Ref[WorkingImage]) -> tuple[Ref[FeatureMap], Ref[RegionGraph]]:
        """Add one image's feature map and region graph, from the backbone or from color and SIFT."""
        settings = self.settings
        feature_map = self.graph.add_task(
            features.compute_feature_map, image, self.backbone_weights, settings.encoder
        )
        if self.backbone_weights:
            regions = self.graph.add_task(features.extract_regions, image, feature_map, settings.regions)
        else:
            regions = self.graph.add_task(
                classic_features.extract_classic_regions,
                image,
                feature_map,
                settings.regions,
                settings.classic,
            )
        return feature_map, regions

    def _add_codebook_task(self) -> Ref[Codebook]:
        """Add the task that fits the codebook to a sample of the images."""
        indices = sample_indices(len(self.images), MAX_CODEBOOK_IMAGES)
        settings = self.settings.codebook
        if self.backbone_weights:
            regions = tuple(self.regions[index] for index in indices)
            return self.graph.add_task(features.build_codebook, regions, settings)
        sift_maps = tuple(self.feature_maps[index] for index in indices)
        return self.graph.add_task(classic_features.build_classic_codebook, sift_maps, settings.words)

    def _add_probe_tasks(self, codebook: Ref[Codebook]) -> SpaceRefs:
        """Add the functional space of every image."""
        if self.backbone_weights:
            return tuple(
                self.graph.add_task(features.project_probes, regions, codebook) for regions in self.regions
            )
        return tuple(
            self.graph.add_task(
                classic_features.project_classic_probes, image, regions, sift, codebook, self.settings.classic
            )
            for image, regions, sift in zip(self.working_images, self.regions, self.feature_maps, strict=True)
        )

    def _add_image_graph_task(self, spaces: SpaceRefs) -> Ref[ImageGraphRecord]:
        """Add the task that selects the image pairs to connect by functional maps."""
        link_stage = video.link_frames if self.job.is_video else functional_maps.link_images
        settings = self.settings.network
        return self.graph.add_task(link_stage, spaces, settings.neighbours, settings.rescaled)

    def _add_map_tasks(
        self, graph_record: Ref[ImageGraphRecord]
    ) -> tuple[MapBatchRefs, Ref[LatentBasisRecord] | None]:
        """Add the alternating optimization of the maps and the latent basis (Eq. 7)."""
        network_settings = self.settings.network
        map_settings = self.settings.maps
        source_batches = list(batched(range(len(self.images)), IMAGES_PER_MAP_BATCH, strict=False))
        map_batches = tuple(
            self.graph.add_task(
                functional_maps.solve_map_batch, graph_record, sources, None, None, map_settings
            )
            for sources in source_batches
        )
        latent = None
        for _ in range(network_settings.map_rounds - 1):
            latent = self.graph.add_task(
                functional_maps.update_latent_basis,
                graph_record,
                map_batches,
                network_settings.latent_size,
                network_settings.consistency,
            )
            map_batches = tuple(
                self.graph.add_task(
                    functional_maps.solve_map_batch,
                    graph_record,
                    sources,
                    latent,
                    previous_maps,
                    map_settings,
                )
                for sources, previous_maps in zip(source_batches, map_batches, strict=True)
            )
        return map_batches, latent

    def _add_supervised_fit_task(
        self,
        map_network: MapNetworkRefs,
        unsupervised_fit: Ref[FitResult],
        held_out_indices: Collection[int] = (),
    ) -> Ref[FitResult]:
        """Add the fit to annotations or to several classes. With neither, return `unsupervised_fit`."""
        annotations = tuple(
            AnnotatedImage(
                index,
                image.annotation.seeds,
                "mask" if image.annotation.type == "boxes" else image.annotation.type,
                image.annotation.instances,
                image.annotation.corrected_labels,
            )
            for index, image in enumerate(self.images)
            if image.annotation.seeds and image.annotation.type and index not in held_out_indices
        )
        all_present = self.settings.all_present
        if len(self.class_ids) > 1:
            anchors_by_key = self.job.class_anchors
            anchors = tuple(
                (index, *anchor)
                for index, image in enumerate(self.images)
                for anchor in anchors_by_key.get(image.working_image.key)
                or anchors_by_key.get(image.original.content.key, ())
            )
            return self.graph.add_task(
                model.fit_multiclass,
                map_network,
                self.class_ids,
                self.job.discover_classes,
                anchors,
                all_present,
                annotations,
                unsupervised_fit,
            )
        if annotations:
            return self.graph.add_task(
                model.fit_foreground,
                map_network,
                self.settings.joint,
                all_present,
                annotations,
                unsupervised_fit,
            )
        return unsupervised_fit

    def _add_serialization_tasks(
        self, map_network: MapNetworkRefs, latent: Ref[LatentBasisRecord] | None, fit_result: Ref[FitResult]
    ) -> list[Ref[SerializedModel]]:
        """Add the tasks that produce the arrays of model.zarr in shards."""
        shard_size = MAP_BATCHES_PER_SHARD * IMAGES_PER_MAP_BATCH
        region_shards = batched(map_network.regions, shard_size, strict=False)
        map_shards = batched(map_network.map_batches, MAP_BATCHES_PER_SHARD, strict=False)
        shards = [self.graph.add_task(model_serialization.serialize_model, fit_result)]
        for shard_index, (regions, map_batches) in enumerate(zip(region_shards, map_shards, strict=True)):
            shard = self.graph.add_task(
                model_serialization.serialize_graph_shard,
                shard_index * shard_size,
                regions,
                map_network.graph_record,
                map_batches,
                latent,
            )
            shards.append(shard)
        return shards

    def _add_prior_tasks(self, fits: Sequence[tuple[Ref[FitResult], int]]) -> list[PriorInputs]:
        """Add region-of-interest and exemplar tasks. `fits` has each image's fit and its index there."""
        weights = self.backbone_weights
        prior_inputs = [
            PriorInputs(regions, feature_map if weights else None, *fit)
            for regions, feature_map, fit in zip(self.regions, self.feature_maps, fits, strict=True)
        ]
        if not weights:
            return prior_inputs
        min_zoom = self.settings.least_zoom
        if self.job.is_video:
            min_zoom = min(min_zoom, VIDEO_MIN_ZOOM_CAP)
        if min_zoom:
            for index, image in enumerate(self.working_images):
                inputs = prior_inputs[index]
                roi_features = self.graph.add_task(
                    random_walker.extract_roi_features,
                    image,
                    inputs,
                    weights,
                    self.settings.encoder,
                    min_zoom,
                )
                prior_inputs[index] = replace(inputs, roi_features=roi_features)
        if self.job.is_video:
            return video_builder.add_exemplar_tasks(self.graph, self.images, prior_inputs)
        return prior_inputs

    def _add_walk_tasks(
        self, prior_inputs: Sequence[PriorInputs], group_fit: Ref[FitResult] | None
    ) -> tuple[Ref[WalkResult], ...]:
        """Add each image's random walk, then the coupled rounds, which exchange only histograms."""
        settings = self.settings.random_walker
        coupling = self.settings.coupling
        if settings.pixel_stage == "none":
            return tuple(
                self.graph.add_task(random_walker.rasterize_region_scores, image, inputs)
                for image, inputs in zip(self.images, prior_inputs, strict=True)
            )
        chain_weight = self.settings.video.chain_weight if self.job.is_video else 0
        is_coupled = chain_weight > 0 or coupling.histogram != "none"
        walks = tuple(
            self.graph.add_task(
                random_walker.run_initial_walk,
                image,
                prior_inputs[index] if prior_inputs else None,
                self.flows[index],
                settings,
                is_coupled,
            )
            for index, image in enumerate(self.images)
        )
        for _ in range(coupling.histogram_rounds if is_coupled else 0):
            if chain_weight:
                targets = video_builder.add_chain_target_tasks(self.graph, walks, chain_weight)
            else:
                group_target = self.graph.add_task(
                    random_walker.compute_group_histogram_target, walks, group_fit, coupling
                )
                targets = [group_target] * len(walks)
            walks = tuple(
                self.graph.add_task(random_walker.run_coupled_walk, image, walk, target, flow, settings)
                for image, walk, target, flow in zip(self.images, walks, targets, self.flows, strict=True)
            )
        return walks

    def _create_instance_extractor(
        self, image: ImageInput, prior_inputs: PriorInputs | None
    ) -> InstanceExtractor:
        """Create an image's extractor, and add its class assignment task if there are several classes."""
        if not prior_inputs or len(self.class_ids) == 1:
            return InstanceExtractor(
                image.working_image, prior_inputs, self.class_ids[0], image.annotation.instances
            )
        class_assignment = self.graph.add_task(
            instances.assign_pixel_classes, image.working_image, prior_inputs, self.settings.random_walker
        )
        return InstanceExtractor(
            image.working_image, prior_inputs, class_assignment, image.annotation.instances
        )

    def _add_map_result(self, image: ImageInput, prior_inputs: PriorInputs) -> MapResult:
        """Add the segmentation of one still image by the maps, without coupling."""
        walk = self.graph.add_task(
            random_walker.run_initial_walk, image, prior_inputs, None, self.settings.random_walker, False
        )
        return self._add_refinement_tasks(image, walk, self._create_instance_extractor(image, prior_inputs))

    def _add_refinement_tasks(
        self, image: ImageInput, walk: Ref[WalkResult], extractor: InstanceExtractor
    ) -> MapResult:
        """Let SAM 2 refine the instances of a walk, unless the mask is an annotation."""
        if image.annotation.determines_mask:
            return MapResult(walk, extractor)
        sam2_input = add_sam2_embedding_task(self.graph, image.original, self.job)
        if not sam2_input:
            return MapResult(walk, extractor)
        mask = self.graph.add_task(instances.finalize_mask, image, walk, extractor)
        refined_walk = self.graph.add_task(
            sam2.refine_boundaries, image, walk, mask, sam2_input, self.settings.random_walker
        )
        return MapResult(refined_walk, extractor)

    def _add_mask_tasks(
        self, index: int, result: MapResult, pixel_fit: Ref[PixelFit] | None
    ) -> Ref[MaskRecord]:
        """Add an image's final mask, from the maps' `result` and any pixel classifier."""
        image = self.images[index]
        if pixel_fit and self.classifier_builder and not image.annotation.determines_mask:
            return self.classifier_builder.add_mask_tasks(index, result, pixel_fit, self.pixel_counts[index])
        return self.graph.add_task(instances.finalize_mask, image, result.walk, result.extractor)
