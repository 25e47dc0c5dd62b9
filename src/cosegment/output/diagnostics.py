"""Warnings about results that are empty for a reason that the user can remove."""

from collections import defaultdict
from collections.abc import Iterator

from cosegment.core.errors import format_name_list
from cosegment.pipeline.job import Job, JobResult


def describe_empty_results(job: Job, job_result: JobResult) -> Iterator[str]:
    """Yield a message for each group without a salient object, and for each with classes that vanished."""
    for group in job_result.groups_without_object:
        yield (
            f"No object stands out in the images{f' in {group}' if group else ''}, so the masks are empty. "
            "Annotate the objects in two or more images."
        )

    annotated_ids = defaultdict[str, set[int]](set)
    predicted_ids = defaultdict[str, set[int]](set)
    for image in job_result.images:
        if image.mask:
            class_ids = annotated_ids if image.label else predicted_ids
            class_ids[image.group].update(instance["class"] for instance in image.instances)
    for group, found_ids in predicted_ids.items():
        class_names = job.get_class_names(group)
        missing_names = [class_names[class_id] for class_id in sorted(annotated_ids[group] - found_ids)]
        if missing_names and len(class_names) > 1:
            yield (
                f"No unannotated image{f' in {group}' if group else ''} has the annotated class "
                f"{format_name_list(missing_names)}. If some should, annotate more examples of it."
            )
