"""Collection of per-image results as masks complete."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from cosegment.pipeline.graph.grouping import ImageGroup
from cosegment.pipeline.job import ImageResult, Job
from cosegment.pipeline.records import MaskRecord, serialize_instances
from cosegment.pipeline.stages.decode import DecodeResult
from cosegment.storage.filesystem.retry import map_requests
from cosegment.storage.store.serialization import Ref
from cosegment.storage.store.store import Store

if TYPE_CHECKING:
    from cosegment.pipeline.graph.plan import GroupPlan
    from cosegment.pipeline.stages.prescan import ImageScan

type CompletedMask = tuple[Sequence[int], Ref[MaskRecord]]  # The entry indices of one image, and its mask.


class ResultCollector:
    """Builds `images`, which holds one `ImageResult` for each job entry."""

    def __init__(
        self, job: Job, decode_results: Sequence[DecodeResult], streamed_scans: Mapping[int, ImageScan]
    ) -> None:
        self._store_url = job.store_url
        self.images = [
            ImageResult(
                name=entry.name,
                origin=entry.source_path,
                group=entry.group,
                skipped=decoded.get_skip_reason(entry),
                picture=decoded.working_image.key if decoded.working_image else None,
                label=entry.annotation.type,
                pixel_count=decoded.pixel_count,
            )
            for entry, decoded in zip(job.entries, decode_results, strict=True)
        ]
        for index, scan in streamed_scans.items():
            self.images[index] = replace(self.images[index], picture=scan.image_key, preview=scan.preview_key)

    def collect_masks(self, masks: Iterable[CompletedMask]) -> list[ImageResult]:
        """Load the masks that are not yet collected, and return the results of their entries."""
        new_masks = [(indices, mask) for indices, mask in masks if not self.images[indices[0]].mask]
        map_requests(self._store_url, self._collect_mask, new_masks, is_cpu_bound=True)
        return [self.images[index] for indices, _ in new_masks for index in indices]

    def rank_suggestions(
        self, group_plans: Iterable[tuple[ImageGroup, GroupPlan]], streamed_groups: Iterable[ImageGroup]
    ) -> None:
        """Rank each group's unannotated images in the order of its fit, then by ascending confidence."""
        rankings: dict[str, list[list[int]]] = {}
        for group, plan in group_plans:
            if order := plan.summary.load().annotation_order:
                rankings[group.name] = [group.entry_indices[index] for index in order]
            else:
                rankings[group.name] = self._sort_by_confidence(group)
        for group in streamed_groups:
            rankings.setdefault(group.name, []).extend(self._sort_by_confidence(group))
        for ranking in rankings.values():
            # Only the first of a set of duplicates needs an annotation.
            unannotated_indices = [
                indices[0] for indices in ranking if not any(self.images[index].label for index in indices)
            ]
            for rank, index in enumerate(unannotated_indices):
                self.images[index] = replace(self.images[index], suggestion=rank)

    def _sort_by_confidence(self, group: ImageGroup) -> list[list[int]]:
        """Return the entry indices of each image of `group`, least confident first."""
        return sorted(group.entry_indices, key=lambda indices: self.images[indices[0]].confidence)

    def _collect_mask(self, completed_mask: CompletedMask) -> None:
        """Load one mask, and copy its statistics to the results of its entries."""
        entry_indices, mask_ref = completed_mask
        result = self.images[entry_indices[0]]
        # Streamed images bypass the session cache, where they would only evict other records.
        store = Store(self._store_url) if result.preview else mask_ref.store
        mask = store.load(mask_ref.key)
        store.load(result.display_key)  # The report needs this, and corruption can still be repaired now.
        for index in entry_indices:
            self.images[index] = replace(
                self.images[index],
                mask=mask_ref.key,
                area=int(np.count_nonzero(mask.pixels)) / mask.pixels.size,
                confidence=mask.confidence,
                found=mask.has_foreground,
                instances=serialize_instances(mask.instances) if mask.instances else (),
            )
