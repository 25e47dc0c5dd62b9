import numpy as np
import pytest

from cosegment.tasks.features.feature_map import FeatureMap
from cosegment.tasks.numerics.arrays import normalize_l2
from cosegment.tasks.random_walker.problem import BACKGROUND, FOREGROUND
from cosegment.tasks.video.exemplar import fit_exemplar
from cosegment.tasks.video.tracking import build_frame_graph, track_foreground

STRIPES = np.tile(np.arange(30).repeat(2), (8, 1))  # Region labels of every frame.


def list_edges(graph):
    return list(zip(graph.sources.tolist(), graph.targets.tolist(), strict=True))


@pytest.mark.parametrize("frame_count", [1, 2, 5, 300])
def test_frame_graph_is_symmetric_with_consecutive_edges_and_bounded_size(frame_count):
    edges = list_edges(
        build_frame_graph(normalize_l2(np.random.default_rng(0).normal(size=(frame_count, 8))), 4)
    )
    assert edges == sorted({(j, i) for i, j in edges if i != j})
    assert {(i, i + 1) for i in range(frame_count - 1)} <= set(edges) and len(edges) <= 10 * frame_count


def test_frame_graph_links_repeated_view():
    angles = np.arange(40) * 2 * np.pi / 30
    assert {(2, 32), (32, 2)} <= set(list_edges(build_frame_graph(np.c_[np.cos(angles), np.sin(angles)], 1)))


def track_stripes(frames, keyframes):
    """Return the stripes that remain in each frame. A frame maps foreground stripes to similarity."""
    similarities = [np.bincount(list(frame), list(frame.values()), 30) for frame in frames]
    scores = track_foreground(
        [np.float32(similarity > 0) for similarity in similarities],
        similarities,
        lambda _: STRIPES,
        keyframes,
    )
    return [np.flatnonzero(frame_scores).tolist() for frame_scores in scores]


def test_track_foreground_removes_distractor_before_and_after_keyframe():
    assert track_stripes([{4: 1, 20: 1}, {5: 1}, {6: 1, 20: 1}, {7: 1, 20: 1}], [1]) == [[4], [5], [6], [7]]


def test_track_foreground_follows_nearest_keyframe():
    assert track_stripes([{4: 1}, {4: 1, 20: 1}, {4: 1, 20: 1}, {20: 1}], [0, 3]) == [[4], [4], [20], [20]]


def test_track_foreground_keeps_fragments_of_occluded_object():
    assert track_stripes([{4: 1, 5: 1}, {5: 1, 7: 1}], [0]) == [[4, 5], [5, 7]]


def test_track_foreground_reacquires_object_at_new_position():
    assert track_stripes([{4: 1}, {}, {20: 1}], [0])[-1] == [20]
    assert 20 in track_stripes([{4: 1}, {4: 0.3}, {4: 0.3, 20: 1}], [0])[-1]


def test_exemplar_adds_missing_part_and_removes_shadow():
    background, body, helmet, shadow = range(4)

    def create_frame(left):
        categories = np.full((20, 30), background)
        categories[6:7, left : left + 6] = helmet
        categories[7:13, left : left + 6] = body
        categories[13:15, left : left + 6] = shadow
        return categories, FeatureMap.from_features(np.eye(8, dtype=np.float32)[categories], np.ones(1))

    categories, feature_map = create_frame(4)
    exemplar = fit_exemplar(
        [(feature_map, np.where(np.isin(categories, [body, helmet]), FOREGROUND, BACKGROUND))]
    )
    categories, feature_map = create_frame(18)
    refined_scores = exemplar.refine_scores(
        np.float32(np.isin(categories, [body, shadow])), feature_map.to_unit_features()
    )
    assert np.array_equal(refined_scores > 0.5, np.isin(categories, [body, helmet]))
