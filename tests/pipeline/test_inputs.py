"""Uploading a job's images to the store."""

from cosegment.pipeline.inputs import upload_local_images
from cosegment.storage.store import store


def test_upload_local_images_stores_records_without_caching(helpers, image_directory, tmp_path):
    job = helpers.create_test_job(image_directory, tmp_path / "store")
    store._cache.clear()
    for verify in False, True:
        entries = upload_local_images(job, verify).entries
        assert all(
            entry.is_stored and store.Store(job.store_url).has_record(entry.content_key) for entry in entries
        )
        assert not store._cache
