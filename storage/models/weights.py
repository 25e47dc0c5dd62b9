"""Pretrained network weights, from a local directory or downloaded from the Hugging Face Hub on first use."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from platformdirs import user_cache_path
from safetensors import SafetensorError, safe_open

from cosegment.core.errors import CosegmentError, format_option
from cosegment.core.schema import stored_as, stored_type
from cosegment.storage.store.serialization import Unhashed

WEIGHTS_FILE = "model.safetensors"
SAM2_MODEL_ID = "facebook/sam2.1-hiera-tiny"
SAM2_SUBDIRECTORY = "sam2"  # Of the directory that the `weights` option names.
SAM2_BLOCK_COUNT = 12  # Of the image encoder. The larger SAM 2 models have more.

# The SHA-256 digest that the Hub publishes for each model's weights file.
KNOWN_DIGESTS = {
    "facebook/dinov2-small": "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    "facebook/dinov2-base": "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
    SAM2_MODEL_ID: "48c14467e5cf9e51870511feb72c89688e82dd74523142c0538b663e193ac2a7",
}

DIGEST_BYTES = 32  # A cached artifact starts with its SHA-256 digest, which detects partial writes.


@stored_type("Weights")
class PretrainedWeights:
    """A weights file that is identified by its content, so that its path may differ between machines.

    Attributes
    ----------
    digest : str
        Hexadecimal SHA-256 digest of the file.
    model_id : str
        Hugging Face repository ID.
    directory : Unhashed[str or None]
        Directory that contains the file, or None for the Hugging Face cache.
    """

    digest: str = stored_as("digest")
    model_id: str = stored_as("model")
    directory: Unhashed[str | None] = stored_as("folder")

    @classmethod
    def resolve(cls, model_id: str, directory: str | None) -> PretrainedWeights:
        """Locate or download a model's weights, and compute their digest.

        Parameters
        ----------
        model_id : str
            A key of `KNOWN_DIGESTS`.
        directory : str or None
            Directory that contains `model.safetensors`. If None, use the published weights.

        Returns
        -------
        PretrainedWeights

        Raises
        ------
        CosegmentError
            If `directory` has no weights file, or the published file cannot be downloaded and verified.
        """
        path = _find_weights_file(model_id, directory)
        return cls(_get_file_digest(path), model_id, Unhashed(directory))

    def get_verified_path(self) -> Path:
        """Return the file's path on this machine, or raise `CosegmentError` if its digest differs."""
        path = _find_weights_file(self.model_id, self.directory.value)
        if _get_file_digest(path) != self.digest:
            raise CosegmentError(f"{path} on a worker differs from the weights that the run started with.")
        return path

    def load_tensors(self, prefix: str | tuple[str, ...] = "") -> dict[str, np.ndarray]:
        """Load the network's tensors.

        Parameters
        ----------
        prefix : str or tuple of str, optional
            Load only the tensors whose names start with this.

        Returns
        -------
        dict of str to ndarray
            The tensors by name, as float32.

        Raises
        ------
        CosegmentError
            If the file is corrupt, or has a different architecture from `model_id`.
        """
        path = self.get_verified_path()
        try:
            with safe_open(path, "numpy") as file:
                names = file.keys()
                tensors = {name: file.get_tensor(name) for name in names if name.startswith(prefix)}
        except (SafetensorError, TypeError) as error:
            raise CosegmentError(f"{path} cannot be read as weights: {error}.") from error
        if self.model_id == SAM2_MODEL_ID:
            block_count = sum(name.endswith(".attn.qkv.weight") for name in names)
            if block_count != SAM2_BLOCK_COUNT or "mask_decoder.iou_token.weight" not in names:
                raise CosegmentError(f"{path} is not a SAM 2 model of the size of {self.model_id}.")
        elif "embeddings.register_tokens" in names or "encoder.layer.0.mlp.fc1.weight" not in names:
            raise CosegmentError(f"{path} is not a DINOv2 model without registers, such as {self.model_id}.")
        return {name: tensor.astype(np.float32, copy=False) for name, tensor in tensors.items()}

    def get_cached_artifact(self, name: str, build_artifact: Callable[[], bytes]) -> bytes:
        """Return data derived from these weights, such as an ONNX graph, through the user's disk cache.

        Parameters
        ----------
        name : str
            Name of the artifact, unique for these weights.
        build_artifact : callable
            Computes the data. Called if the cached file is missing, corrupt or inaccessible.

        Returns
        -------
        bytes
        """
        path = user_cache_path("cosegment") / f"{self.digest}-{name}"
        with suppress(OSError):
            cached_data = path.read_bytes()
            actual_digest = hashlib.sha256(memoryview(cached_data)[DIGEST_BYTES:]).digest()
            if actual_digest == cached_data[:DIGEST_BYTES]:
                return cached_data[DIGEST_BYTES:]
        artifact = build_artifact()
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(hashlib.sha256(artifact).digest() + artifact)
        return artifact


def _find_weights_file(model_id: str, directory: str | None) -> Path:
    """Return the weights file in `directory`, or the published file if `directory` is None."""
    if directory is not None:
        path = Path(directory) / WEIGHTS_FILE
        if not path.is_file():
            raise CosegmentError(
                f"{format_option('weights')}: {path} does not exist. "
                f"Download it from huggingface.co/{model_id}."
            )
        return path

    # Checking the cache first avoids network access in later runs.
    cached_path = try_to_load_from_cache(model_id, WEIGHTS_FILE)
    if not isinstance(cached_path, str):
        return _download_weights(model_id, corrupt_path=None)
    if _get_file_digest(Path(cached_path)) != KNOWN_DIGESTS[model_id]:
        return _download_weights(model_id, corrupt_path=cached_path)
    return Path(cached_path)


def _download_weights(model_id: str, corrupt_path: str | None) -> Path:
    """Download and verify the published weights. `corrupt_path` is a cached copy to replace, if any."""
    relative_path = f"{SAM2_SUBDIRECTORY}/{WEIGHTS_FILE}" if model_id == SAM2_MODEL_ID else WEIGHTS_FILE
    try:
        path = Path(hf_hub_download(model_id, WEIGHTS_FILE, force_download=corrupt_path is not None))
    except Exception as error:  # huggingface_hub propagates the exceptions of its HTTP client.
        cache_state = f"are corrupt in {corrupt_path}" if corrupt_path else "are not on this machine"
        if model_id == SAM2_MODEL_ID:
            alternative = f"use {format_option('outliner', 'none')}"
        else:
            alternative = f"use {format_option('preset', 'classic')}, which needs no weights"
        raise CosegmentError(
            f"The weights of {model_id} {cache_state}, and downloading them from huggingface.co "
            f"failed ({type(error).__name__}). Set {format_option('weights')} to a directory that "
            f"contains {relative_path}, or {alternative}."
        ) from error
    if _get_file_digest(path) != KNOWN_DIGESTS[model_id]:
        raise CosegmentError(
            f"{path} was downloaded, but is not the published {model_id}: its SHA-256 differs. "
            f"Try again, or set {format_option('weights')} to a directory that contains {relative_path}."
        )
    return path


def _get_file_digest(path: Path) -> str:
    """Return a file's SHA-256 digest, which is cached until the file's timestamps change."""
    stat_result = path.stat()
    return _hash_file(path, stat_result.st_mtime_ns, stat_result.st_ctime_ns)


@lru_cache
def _hash_file(path: Path, *_timestamps: int) -> str:
    """Compute a file's SHA-256 digest. `_timestamps` only contributes to the cache key."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
