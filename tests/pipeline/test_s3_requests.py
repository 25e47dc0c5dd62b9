"""The requests that a store sends to a real S3 server."""

from s3fs import S3FileSystem

from cosegment.storage.store.store import Store


def test_store_load_from_s3_sends_only_get_requests(s3, monkeypatch):
    store = Store.open("s3://bucket/requests.zarr", create=True)
    store.save("key", (1, 2))
    methods = []
    call_s3 = S3FileSystem._call_s3

    async def record_call(filesystem, method, *arguments, **options):
        methods.append(method)
        return await call_s3(filesystem, method, *arguments, **options)

    monkeypatch.setattr(S3FileSystem, "_call_s3", record_call)
    assert store.load("key") == (1, 2)
    assert methods == ["get_object", "get_object"]
