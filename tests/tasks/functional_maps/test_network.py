import numpy as np
import pytest
import scipy.linalg
from scipy.spatial.distance import cdist

from cosegment.tasks.functional_maps.eigenproblems import (
    build_joint_matrix,
    compute_joint_eigenpairs,
    compute_latent_basis,
)
from cosegment.tasks.functional_maps.image_graph import ImageGraph, build_image_graph
from cosegment.tasks.functional_maps.network import MapNetwork
from cosegment.tasks.functional_maps.normalized_cut import find_normalized_cut_threshold

BASIS_SIZE = 10


def create_network(count, noise=0.1, seed=0):
    """Create maps that are noisy rotations between random bases, on a graph with some one-way edges."""
    rng = np.random.default_rng(seed)
    full_graph = build_image_graph(rng.normal(size=(count, 4)), 5)
    keep = rng.random(len(full_graph.sources)) < 0.8
    graph = ImageGraph(
        count, full_graph.sources[keep], full_graph.targets[keep], rng.uniform(0.3, 1, keep.sum())
    )
    bases = np.linalg.qr(rng.normal(size=(count, BASIS_SIZE, BASIS_SIZE)))[0]
    maps = bases[graph.targets] @ bases[graph.sources].mT
    return MapNetwork(graph, (maps + noise * rng.normal(size=maps.shape)).astype(np.float32))


def iter_edges(network):
    return zip(network.graph.sources, network.graph.targets, network.graph.weights, network.maps, strict=True)


def compute_disagreement(network, functions):
    return sum(
        weight * ((functional_map @ functions[i] - functions[j]) ** 2).sum()
        for i, j, weight, functional_map in iter_edges(network)
    )


def create_image_costs(count):
    return (
        np.sort(np.random.default_rng(1).random((count, BASIS_SIZE)))[:, :, None] * np.eye(BASIS_SIZE) + 0.01
    )


def test_image_graph_is_symmetric_knn_with_weights_of_equation_3():
    points = np.random.default_rng(0).normal(size=(300, 6))
    distance = cdist(points, points)
    is_linked = np.isin(distance.argsort(1).argsort(1), range(1, 5))
    is_linked |= is_linked.T
    graph = build_image_graph(points, 4)
    np.testing.assert_array_equal(np.c_[graph.sources, graph.targets], np.argwhere(is_linked))
    expected = np.exp(-(distance[is_linked] ** 2) / (2 * np.median(distance[is_linked]) ** 2))
    np.testing.assert_allclose(graph.weights, expected.clip(0.01), rtol=1e-4)
    np.testing.assert_array_equal(graph.targets[graph.get_outgoing_edges(7)], np.flatnonzero(is_linked[7]))


@pytest.mark.parametrize("count", [1, 2, 6])
def test_image_graph_of_identical_images_has_uniform_weights(count):
    graph = build_image_graph(np.ones((count, 3)), 10)
    assert graph.weights.tolist() == [1] * count * (count - 1)
    np.testing.assert_allclose(graph.normalize_weights().weights * (count - 1), 1, rtol=1e-6)


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("count", [1, 9])
def test_transport_sums_weighted_incoming_functions(count, shape):
    network = create_network(count)
    functions = np.random.default_rng(2).normal(size=(count, BASIS_SIZE, *shape))
    expected = np.zeros_like(functions)
    for i, j, weight, functional_map in iter_edges(network):
        expected[j] += weight * functional_map @ functions[i]
    np.testing.assert_allclose(network.transport(functions), expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_consistency_and_joint_matrices_are_symmetric_and_match_definitions(seed):
    network = create_network(12, 0.5, seed)
    costs = create_image_costs(12)
    functions = np.random.default_rng(seed).normal(size=(12, BASIS_SIZE, 4))
    flat = functions.reshape(-1, 4)
    image_cost = sum(
        np.trace(function.T @ cost @ function) for function, cost in zip(functions, costs, strict=True)
    )
    for matrix, expected in [
        (network.build_consistency_matrix(), compute_disagreement(network, functions)),
        (build_joint_matrix(network, costs, 3), image_cost + 3 * compute_disagreement(network, functions)),
    ]:
        assert np.trace(flat.T @ (matrix @ flat)) == pytest.approx(expected, rel=1e-5)
        np.testing.assert_allclose(matrix.toarray(), matrix.toarray().T, atol=1e-5)


@pytest.mark.parametrize("count", [2, 3, 40])
def test_latent_basis_spans_dense_eigenvectors(count):
    network = create_network(count)
    values, vectors = np.linalg.eigh(network.build_consistency_matrix().toarray().astype(float))
    latent = compute_latent_basis(network, BASIS_SIZE, tolerance=1e-4)
    flat = latent.reshape(-1, BASIS_SIZE)
    np.testing.assert_allclose(flat.T @ flat, np.eye(BASIS_SIZE), atol=1e-4)
    assert compute_disagreement(network, latent) == pytest.approx(
        values[:BASIS_SIZE].sum(), rel=1e-3, abs=1e-5
    )
    assert scipy.linalg.subspace_angles(flat, vectors[:, :BASIS_SIZE]).max() < 1e-2


def test_latent_basis_of_consistent_maps_has_equal_norm_in_each_image():
    network = create_network(30, noise=0)
    latent = compute_latent_basis(network, 6, tolerance=1e-4)
    assert compute_disagreement(network, latent) < 1e-4
    np.testing.assert_allclose((latent**2).sum((1, 2)) * 30, 6, rtol=1e-2)


@pytest.mark.parametrize("anchored", [False, True])
@pytest.mark.parametrize("count", [1, 2, 40])
def test_joint_eigenpairs_match_dense_solve_and_are_deterministic(count, anchored):
    network = create_network(count)
    costs = create_image_costs(count)
    anchor = np.random.default_rng(3).normal(size=(count, BASIS_SIZE)) / count if anchored else None
    dense = build_joint_matrix(network, costs, 2).toarray() - (np.outer(anchor, anchor) if anchored else 0)
    values, vectors = np.linalg.eigh(dense.astype(float))
    actual = compute_joint_eigenpairs(network, costs, 2, 3, anchor)
    np.testing.assert_allclose(actual.values, values[:3], atol=1e-4)
    np.testing.assert_allclose(np.abs(actual.vectors.reshape(-1, 3).T @ vectors[:, :3]), np.eye(3), atol=2e-2)
    np.testing.assert_array_equal(
        actual.vectors, compute_joint_eigenpairs(network, costs, 2, 3, anchor).vectors
    )


def test_normalized_cut_threshold_splits_path_graph_at_weakest_edge():
    edge_weights = np.ones(9)
    edge_weights[6] = 0.05
    weights = np.diag(edge_weights, 1) + np.diag(edge_weights, -1)
    assert 6 <= find_normalized_cut_threshold(np.arange(10.0), weights) < 7
    assert find_normalized_cut_threshold(np.ones(10), weights) == 1
