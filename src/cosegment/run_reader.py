"""Access to the superpixels, bases and functional maps of a finished run, by image name."""

import difflib
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import ArrayLike

from cosegment.core.errors import CosegmentError
from cosegment.core.run_length import RunLengthArray
from cosegment.inputs.result_corrections import open_finished_run
from cosegment.output.manifest import Manifest
from cosegment.output.saved_model import SavedModel
from cosegment.pipeline.interactive.finished_run import FinishedRun, ImageHandle
from cosegment.storage.filesystem.files import PathLike
from cosegment.storage.models.model_zarr import SerializedModel, escape_image_name
from cosegment.storage.output.directory import MANIFEST_FILE
from cosegment.tasks.functional_maps.admm import solve_pairwise_map
from cosegment.tasks.functional_maps.correspondence import Correspondence, PatchGrid

PATCH_GRID_CACHE_SIZE = 8  # Images whose patch features stay in memory, at a few megabytes each.


def open_run(out: PathLike) -> Run:
    """Open the superpixels, bases and functional maps of a finished run.

    Parameters
    ----------
    out : path
        Output directory of the run, or its model.zarr. `Run.match` and `Run.transfer` require the output
        directory and its store.

    Returns
    -------
    Run
        A snapshot of the run.

    Raises
    ------
    CosegmentError
        If the model is missing or corrupt.

    Examples
    --------
    >>> run = cosegment.open_run("out")
    >>> run.match([(120, 80)], "img_01", "img_02")
    """
    model = SavedModel.from_path(out, None)
    manifest = Manifest.load(model.path) if (model.path / MANIFEST_FILE).exists() else None
    return Run(model, manifest)


@dataclass(frozen=True)
class _ImageNode:
    """One image in the functional map network. Duplicate images compare equal."""

    group: str  # The group of the model.
    index: int | str  # Index in that model, or the store key of an image that only went through inference.
    regions: np.ndarray = field(compare=False)  # (h, w) superpixel index of each pixel.
    arrays: dict[str, np.ndarray] = field(compare=False)  # The image's slice of each array in model.zarr.

    @classmethod
    def from_model(cls, model: SerializedModel, group: str, index: int) -> _ImageNode:
        """Read an image that the model was fitted to."""
        arrays = model.arrays
        run_counts = arrays["outline_runs"]
        runs = slice(run_counts[:index].sum(), run_counts[: index + 1].sum())
        shape = tuple(arrays["outline_size"][index])
        regions = RunLengthArray(
            arrays["outline_region"][runs], arrays["outline_length"][runs], shape
        ).to_array()
        region_count = regions.max() + 1
        image_arrays = {name: arrays[name][index, :region_count] for name in ("area", "basis", "functions")}
        image_arrays |= {
            name: arrays[name][index] for name in ("probes", "eigenvalues", "latent") if name in arrays
        }
        return cls(group, index, regions, image_arrays)

    @classmethod
    def from_store(cls, handle: ImageHandle, is_grouped: bool) -> _ImageNode:
        """Read an image that is not in the model, from its records in the store."""
        prior_inputs = handle.plan.prior_inputs[handle.image_index]
        space = handle.plan.spaces[handle.image_index].load()
        arrays = {
            "area": space.area,
            "basis": space.basis.vectors,
            "functions": prior_inputs.foreground_scores,
            "probes": space.probes,
            "eigenvalues": space.basis.eigenvalues,
        }
        group = handle.group.name if is_grouped else ""
        return cls(group, handle.image.working_image.key, prior_inputs.regions.load().labels, arrays)


class Run:
    """A snapshot of a finished run, as returned by `open_run`.

    An image has K superpixels (regions) and M basis functions. Every method raises `CosegmentError` for the
    name of an unknown or skipped image.
    """

    def __init__(self, model: SavedModel, manifest: Manifest | None) -> None:
        self._model = model
        self._manifest = manifest
        self._settings = model.resolve_settings({})
        images = manifest.photos if manifest else ()
        is_inference_run = bool(manifest and manifest.request.model)
        self._image_indices = {image.name: index for index, image in enumerate(images)}
        self._inference_names = {image.name for image in images if image.preview or is_inference_run}
        self._model_indices: dict[str, tuple[str, int]] = {}  # Group and index of each fitted image.
        for group, group_model in model.groups.items():
            self._model_indices |= {
                name: (group, index) for index, name in enumerate(group_model.image_names)
            }
            for duplicate, original in group_model.attributes["same_as"].items():
                self._model_indices[escape_image_name(duplicate)] = self._model_indices[
                    escape_image_name(original)
                ]
        self._get_patch_grid = lru_cache(PATCH_GRID_CACHE_SIZE)(self._load_patch_grid)

    def __repr__(self) -> str:
        return f"<Run: {len(self.photos)} images in {self._model.path}>"

    @property
    def photos(self) -> list[str]:
        """Names of the run's images, excluding skipped ones."""
        if self._manifest is None:
            return sorted(self._model_indices)
        return [image.name for image in self._manifest.photos if image.mask]

    def regions(self, photo: str) -> np.ndarray:
        """Return the superpixel index of each pixel.

        Parameters
        ----------
        photo : str
            Image name.

        Returns
        -------
        ndarray of shape (h, w)
            Indices from 0 to K - 1, at the reduced resolution at which the superpixels were computed.
        """
        return self._get_node(photo).regions.copy()

    def area(self, photo: str) -> np.ndarray:
        """Return the area of each superpixel.

        Parameters
        ----------
        photo : str
            Image name.

        Returns
        -------
        ndarray of shape (K,)
            Fractions of the image's area.
        """
        return self._get_node(photo).arrays["area"].copy()

    def basis(self, photo: str) -> np.ndarray:
        """Return the basis of an image's functional space.

        Parameters
        ----------
        photo : str
            Image name.

        Returns
        -------
        ndarray of shape (K, M)
            The eigenvectors of the superpixel graph's Laplacian with the smallest eigenvalues.
        """
        return self._get_node(photo).arrays["basis"].copy()

    def functions(self, photo: str) -> np.ndarray:
        """Return the segmentation function.

        Parameters
        ----------
        photo : str
            Image name.

        Returns
        -------
        ndarray of shape (K,)
            Score of each superpixel, above 0.5 on the foreground.
        """
        node = self._get_node(photo)
        is_inverted = self._model.groups[node.group].attributes["figures"]["inverted"]
        return 1 - node.arrays["functions"] if is_inverted else node.arrays["functions"].copy()

    def latent(self, photo: str) -> np.ndarray:
        """Return the latent basis: the m functions on which the maps of the set are consistent.

        Parameters
        ----------
        photo : str
            Image name.

        Returns
        -------
        ndarray of shape (M, m)
            Coefficients in the image's basis.

        Raises
        ------
        CosegmentError
            If the model was not fitted to this image, or the setting `map_rounds` was 1.
        """
        latent_basis = self._get_node(photo).arrays.get("latent")
        if latent_basis is None:
            raise CosegmentError(
                f"{photo} has no latent basis. Only the images that a model was fitted to have one, "
                "and only if map_rounds was at least 2. The preset fast sets it to 1."
            )
        return latent_basis.copy()

    def map(self, source: str, target: str) -> np.ndarray:
        """Return the functional map between two images. It is solved now if the run did not link them.

        Parameters
        ----------
        source : str
            Name of the source image.
        target : str
            Name of the target image, in the same group.

        Returns
        -------
        ndarray of shape (M, M)
            Matrix from coefficients in the basis of `source` to coefficients in the basis of `target`.
        """
        source_node = self._get_node(source)
        target_node = self._get_node(target)
        if source_node.group != target_node.group:
            raise CosegmentError(f"{source} and {target} are in different groups, so no map connects them.")
        if source_node == target_node:
            return np.eye(source_node.arrays["basis"].shape[1], dtype=np.float32)
        arrays = self._model.groups[source_node.group].arrays
        is_matching_edge = (arrays["source"] == source_node.index) & (arrays["target"] == target_node.index)
        stored_maps = arrays["maps"][is_matching_edge]
        if len(stored_maps):
            return stored_maps[0]
        return solve_pairwise_map(
            (source_node.arrays["probes"], source_node.arrays["eigenvalues"]),
            (target_node.arrays["probes"], target_node.arrays["eigenvalues"]),
            self._settings.maps,
            self._settings.network.rescaled,
        )

    def match(self, points: ArrayLike, source: str, target: str) -> np.ndarray:
        """Find the points of one image that correspond to points of another.

        Parameters
        ----------
        points : array_like of shape (..., 2)
            Pixel coordinates (x, y) in `source`. A point that contains NaN gives NaN.
        source : str
            Name of the source image.
        target : str
            Name of the target image, in the same group.

        Returns
        -------
        ndarray of shape (..., 2), float
            Pixel coordinates (x, y) in `target`.

        Raises
        ------
        CosegmentError
            If `points` has the wrong shape, a point lies outside `source`, or the store is missing.
        """
        source_points = _to_numeric_array(points, "points").astype(float)
        height, width = self._get_image_shape(source)
        source_size = np.array([width, height])
        if source_points.shape == (0,):
            source_points = source_points.reshape(0, 2)
        if source_points.shape[-1:] != (2,):
            raise CosegmentError(f"points must be pairs of x and y; got the shape {source_points.shape}.")
        is_outside = ((source_points < -0.5) | (source_points > source_size)).any(-1)
        if is_outside.any():
            x, y = source_points[is_outside][0]
            raise CosegmentError(
                f"The point x={x:g}, y={y:g} lies outside {source}, "
                f"which is {width} pixels wide and {height} high."
            )
        correspondence = self._build_correspondence(source, target)
        if correspondence is None:
            return source_points
        is_valid = ~np.isnan(source_points).any(-1)
        normalized_points = (source_points[is_valid] + 0.5) / source_size
        target_size = self._get_image_shape(target)[::-1]
        target_points = np.full_like(source_points, np.nan)
        target_points[is_valid] = correspondence.match_points(normalized_points) * target_size - 0.5
        return target_points

    def transfer(self, values: ArrayLike, source: str, target: str) -> np.ndarray:
        """Transfer per-pixel values from one image to another.

        Parameters
        ----------
        values : array_like of shape (H, W) or (H, W, C)
            Finite values on the pixels of `source`. Booleans and integers of shape (H, W) are labels, which
            are never blended. All other values are averaged.
        source : str
            Name of the source image.
        target : str
            Name of the target image, in the same group.

        Returns
        -------
        ndarray
            Values on the pixels of `target`, with the dtype and channels of `values`.

        Raises
        ------
        CosegmentError
            If `values` has the wrong shape or is not finite, or the store is missing.
        """
        source_values = _to_numeric_array(values, "values")
        source_shape = self._get_image_shape(source)
        if source_values.shape[:2] != source_shape or source_values.ndim > 3 or not source_values.size:
            raise CosegmentError(
                f"values on {source} must have the shape {source_shape}, with or without channels; "
                f"got {source_values.shape}."
            )
        if not np.isfinite(source_values).all():
            raise CosegmentError(f"values on {source} must be finite; got NaN or infinity.")
        correspondence = self._build_correspondence(source, target)
        if correspondence is None:
            return source_values.copy()
        target_shape = self._get_image_shape(target)
        is_integer = source_values.dtype.kind != "f"
        if is_integer and source_values.ndim == 2:
            return correspondence.transfer_labels(source_values, target_shape)
        transferred = correspondence.transfer_functions(source_values, target_shape)
        transferred = transferred.reshape(target_shape + source_values.shape[2:])
        if is_integer:
            transferred = transferred.round()
        return transferred.astype(source_values.dtype, copy=False)

    def _build_correspondence(self, source: str, target: str) -> Correspondence | None:
        """Return the dense correspondence between two images, or None if they are identical."""
        if self._get_node(source) == self._get_node(target):
            return None
        forward_map = self.map(source, target)
        backward_map = self.map(target, source)
        uses_sift = self._settings.encoder.backbone == "none"
        return Correspondence(
            self._get_patch_grid(source), self._get_patch_grid(target), forward_map, backward_map, uses_sift
        )

    def _get_node(self, name: str) -> _ImageNode:
        """Return an image's arrays, from the model if it was fitted to the image, or else from the store."""
        if name in self._inference_names:
            return _ImageNode.from_store(self._get_image_handle(name), self._model.is_grouped)
        model_index = self._model_indices.get(escape_image_name(str(name)))
        if model_index is None:
            raise self._create_missing_image_error(name)
        group, index = model_index
        return _ImageNode.from_model(self._model.groups[group], group, index)

    def _load_patch_grid(self, name: str) -> PatchGrid:
        """Load an image's patch features from the store."""
        node = self._get_node(name)
        handle = self._get_image_handle(name)
        features = handle.plan.feature_maps[handle.image_index].load().to_unit_features()
        return PatchGrid.from_features(features, node.regions, node.arrays["basis"], node.arrays["functions"])

    def _get_image_shape(self, name: str) -> tuple[int, int]:
        """Return the height and width of an image at full resolution."""
        return self._get_image_handle(name).image.working_image.load().original_size

    def _get_image_handle(self, name: str) -> ImageHandle:
        """Return the handle to an image's records in the store."""
        if self._manifest is None:
            raise CosegmentError(
                f"{self._model.path} is only a model. transfer and match require the run's output directory."
            )
        if name not in self._image_indices or self._manifest.photos[self._image_indices[name]].skipped:
            raise self._create_missing_image_error(name)
        return self._finished_run.get_image_handle(self._image_indices[name])

    @cached_property
    def _finished_run(self) -> FinishedRun:
        """The run's records in the store, opened on first use."""
        assert self._manifest
        try:
            return open_finished_run(*self._manifest.load_job_and_result(self._model.path))
        except CosegmentError as error:
            raise CosegmentError(
                f"This operation requires the run's store. Run again to restore it. {error}"
            ) from error

    def _create_missing_image_error(self, name: str) -> CosegmentError:
        """Return the error that explains why the image `name` is unavailable."""
        if self._manifest and name in self._image_indices:
            reason = self._manifest.photos[self._image_indices[name]].skipped
            return CosegmentError(f"{name} was skipped. {reason}")
        if name in self._model_indices:
            return CosegmentError(
                f"{name} is one of the model's images, but not an input of this run. "
                "Apply the model to it together with the new images."
            )
        (closest_name,) = difflib.get_close_matches(str(name), self.photos, 1, cutoff=0)
        return CosegmentError(
            f"{self._model.path} has no image {name!r}. The closest name is {closest_name!r}."
        )


def _to_numeric_array(value: ArrayLike, parameter: str) -> np.ndarray:
    """Convert `value` to a boolean, integer or float array, or raise CosegmentError naming `parameter`."""
    with suppress(ValueError):  # Raised for ragged sequences.
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array
    raise CosegmentError(f"{parameter} must be an array of numbers.")
