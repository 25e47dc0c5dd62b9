"""Stages that build the image graph and solve for cycle-consistent functional maps (Eq. 7)."""

from dataclasses import replace

import numpy as np

from cosegment.core.errors import CosegmentError, format_option
from cosegment.core.schema import stored_as, stored_type
from cosegment.core.settings import MapSettings
from cosegment.pipeline.stage import stage
from cosegment.storage.store.serialization import Ref
from cosegment.tasks.features.codebook import FunctionalSpace
from cosegment.tasks.features.laplacian_basis import normalize_eigenvalues
from cosegment.tasks.functional_maps.admm import MapProblem, solve_maps
from cosegment.tasks.functional_maps.eigenproblems import compute_latent_basis
from cosegment.tasks.functional_maps.image_graph import ImageGraph, build_image_graph
from cosegment.tasks.functional_maps.network import MapNetwork

# Concatenated, the batches are the maps of all edges in order, with shape (n_edges, M, M).
type MapBatchRefs = tuple[Ref[np.ndarray], ...]


@stored_type("Links")
class ImageGraphRecord:
    """The image graph with the functional space of each node.

    Attributes
    ----------
    graph : ImageGraph
        Weighted nearest-neighbor graph.
    spaces : tuple of Ref
        Functional space of each image.
    is_rescaled : bool
        Whether weights are normalized by degree, eigenvalues by their maximum, and the latent basis Y
        is scaled by √N. The paper rescales none of them.
    """

    graph: ImageGraph = stored_as("graph")
    spaces: tuple[Ref[FunctionalSpace], ...] = stored_as("spaces")
    is_rescaled: bool = stored_as("rescaled")

    def load_network(self, map_batches: MapBatchRefs) -> MapNetwork:
        """Load all maps, and combine them with the graph."""
        return MapNetwork(self.graph, np.concatenate([batch.load() for batch in map_batches]))


@stored_type("Latent")
class LatentBasisRecord:
    """The latent basis Y, with shape (n_images, M, m), and the weight λ of the consistency term."""

    basis: np.ndarray = stored_as("basis")
    consistency_weight: float = stored_as("weight")


@stage("image_graph", version=1)
def link_images(
    spaces: tuple[Ref[FunctionalSpace], ...], neighbor_count: int, is_rescaled: bool
) -> ImageGraphRecord:
    """Connect each image to its nearest neighbors by global descriptor."""
    descriptors = np.array([space.load().descriptor for space in spaces])
    graph = build_image_graph(descriptors, neighbor_count)
    return ImageGraphRecord(graph.normalize_weights() if is_rescaled else graph, spaces, is_rescaled)


@stage("functional_maps", version=1)
def solve_map_batch(
    graph_record: Ref[ImageGraphRecord],
    source_indices: tuple[int, ...],
    latent: Ref[LatentBasisRecord] | None,
    previous_maps: Ref[np.ndarray] | None,
    settings: MapSettings,
) -> np.ndarray:
    """Solve the outgoing maps (n_edges, M, M) of consecutive images, starting from `previous_maps`."""
    maps = []
    edge_start = 0
    for source_index in source_indices:
        latent_basis = latent.load() if latent else None
        problem = _build_map_problem(graph_record.load(), source_index, latent_basis, settings)
        edge_stop = edge_start + len(problem.target_probes)
        if settings.map_solver == "admm":
            initial_maps = previous_maps.load()[edge_start:edge_stop] if previous_maps else None
            maps.append(solve_maps(problem, settings.map_steps, initial_maps))
        else:
            maps.append(_solve_with_cvxpy(problem))
        edge_start = edge_stop
    return np.concatenate(maps)


@stage("latent_basis", version=1, is_barrier=True)
def update_latent_basis(
    graph_record: Ref[ImageGraphRecord], map_batches: MapBatchRefs, size: int, consistency_weight: float
) -> LatentBasisRecord:
    """Compute the `size` latent functions that the current maps preserve best."""
    record = graph_record.load()
    network = record.load_network(map_batches)
    basis = compute_latent_basis(network, min(size, network.maps.shape[1]))
    scale = np.float32(np.sqrt(len(basis)) if record.is_rescaled else 1)
    return LatentBasisRecord(basis * scale, consistency_weight)


def _build_map_problem(
    record: ImageGraphRecord, source_index: int, latent: LatentBasisRecord | None, settings: MapSettings
) -> MapProblem:
    """Assemble the problem for all outgoing maps of one image."""
    target_indices = record.graph.targets[record.graph.get_outgoing_edges(source_index)]
    image_indices = np.r_[source_index, target_indices]
    spaces = [record.spaces[index].load() for index in image_indices]
    probes = np.array([space.probes for space in spaces])
    rescale = normalize_eigenvalues if record.is_rescaled else np.asarray
    eigenvalues = np.array([rescale(space.basis.eigenvalues) for space in spaces])
    problem = MapProblem(
        probes[0], probes[1:], eigenvalues[0], eigenvalues[1:], settings.commutativity, settings.ridge
    )
    if latent is None:
        return problem
    bases = latent.basis[image_indices]
    return replace(
        problem, consistency=latent.consistency_weight, source_latent=bases[0], target_latents=bases[1:]
    )


def _solve_with_cvxpy(problem: MapProblem) -> np.ndarray:
    """Solve `problem` with the optional CVXPY solver."""
    try:
        from cosegment.tasks.functional_maps.cvxpy_solver import solve_maps_cvxpy

        return solve_maps_cvxpy(problem)
    except ImportError as error:
        option = format_option("map_solver", "cvxpy")
        raise CosegmentError(f"{option} requires cvxpy. Install Cosegment's `cvxpy` extra.") from error
