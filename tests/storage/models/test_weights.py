"""Resolution, verification and caching of pretrained weights."""

from pathlib import Path
from typing import get_args, get_type_hints

import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache
from safetensors.numpy import save_file

from cosegment.core.errors import CosegmentError
from cosegment.core.settings import EncoderSettings
from cosegment.storage.models import weights as weights_module
from cosegment.storage.models.weights import KNOWN_DIGESTS, SAM2_MODEL_ID, WEIGHTS_FILE, PretrainedWeights

MODEL_ID = "facebook/dinov2-small"


def create_weights(directory, value=0, tensor_name="encoder.layer.0.mlp.fc1.weight"):
    """Save a weights file with one float16 tensor in `directory`, and resolve it."""
    directory.mkdir(exist_ok=True)
    save_file({tensor_name: np.full(3, value, np.float16)}, directory / WEIGHTS_FILE)
    return PretrainedWeights.resolve(MODEL_ID, str(directory))


@pytest.fixture
def download_queue(backbone_weights, tmp_path, monkeypatch):
    """Fake a Hub cache with one flipped bit. Each download pops "valid" or "corrupt" from the queue."""
    valid_data = Path(try_to_load_from_cache(MODEL_ID, WEIGHTS_FILE)).read_bytes()
    contents = {"valid": valid_data, "corrupt": valid_data[:-1] + bytes([valid_data[-1] ^ 1])}
    cached_path = tmp_path / WEIGHTS_FILE
    cached_path.write_bytes(contents["corrupt"])
    queue = []

    def download_file(repository_id, file_name, force_download=False):
        if force_download:
            cached_path.write_bytes(contents[queue.pop(0)])
        return str(cached_path)

    monkeypatch.setattr(weights_module, "try_to_load_from_cache", lambda *_: str(cached_path))
    monkeypatch.setattr(weights_module, "hf_hub_download", download_file)
    return queue


def test_weights_digest_depends_on_content_and_not_on_path(tmp_path):
    original = create_weights(tmp_path / "original")
    identical = create_weights(tmp_path / "identical")
    different = create_weights(tmp_path / "different", value=1)
    assert original.digest == identical.digest != different.digest
    assert [tensor.dtype for tensor in original.load_tensors().values()] == [np.float32]


def test_load_tensors_with_different_file_on_worker_raises(tmp_path):
    client_weights = create_weights(tmp_path / "client", value=0)
    worker_weights = create_weights(tmp_path / "worker", value=1)
    with pytest.raises(CosegmentError, match="differs from the weights"):
        PretrainedWeights(client_weights.digest, MODEL_ID, worker_weights.directory).load_tensors()


def test_missing_incompatible_or_corrupt_weights_error_names_file(tmp_path):
    with pytest.raises(CosegmentError, match=f"{WEIGHTS_FILE} does not exist"):
        PretrainedWeights.resolve(MODEL_ID, str(tmp_path))
    with pytest.raises(CosegmentError, match=f"{WEIGHTS_FILE} is not a DINOv2"):
        create_weights(tmp_path / "incompatible", tensor_name="conv.weight").load_tensors()
    with pytest.raises(CosegmentError, match=f"{WEIGHTS_FILE} is not a SAM 2"):
        PretrainedWeights.resolve(SAM2_MODEL_ID, str(tmp_path / "incompatible")).load_tensors()
    (tmp_path / WEIGHTS_FILE).write_bytes(b"<html>")
    with pytest.raises(CosegmentError, match=f"{WEIGHTS_FILE} cannot be read"):
        PretrainedWeights.resolve(MODEL_ID, str(tmp_path)).load_tensors()


def test_get_cached_artifact_rebuilds_only_if_cached_file_is_truncated(tmp_path, monkeypatch):
    monkeypatch.setattr(weights_module, "user_cache_path", lambda name: tmp_path / "cache")
    weights = create_weights(tmp_path)
    build_artifact = iter([b"first", b"second"]).__next__
    for _ in range(2):
        assert weights.get_cached_artifact("graph", build_artifact) == b"first"
    (cached_path,) = (tmp_path / "cache").iterdir()
    cached_path.write_bytes(cached_path.read_bytes()[:-1])
    assert weights.get_cached_artifact("graph", build_artifact) == b"second"


def test_resolve_with_corrupt_cache_downloads_and_verifies_again(backbone_weights, download_queue):
    with pytest.raises(CosegmentError, match=r"are corrupt in .* downloading them .* failed"):
        PretrainedWeights.resolve(MODEL_ID, None)
    download_queue.extend(["corrupt", "valid"])
    with pytest.raises(CosegmentError, match="SHA-256 differs"):
        PretrainedWeights.resolve(MODEL_ID, None)
    for _ in range(2):
        assert PretrainedWeights.resolve(MODEL_ID, None).digest == backbone_weights.digest


def test_known_digests_cover_all_networks():
    backbones = set(get_args(get_type_hints(EncoderSettings)["backbone"])) - {"none"}
    assert {f"facebook/{name}" for name in backbones} | {SAM2_MODEL_ID} == KNOWN_DIGESTS.keys()
