import cv2
import numpy as np
import pytest

from cosegment.tasks.video.optical_flow import ResidualFlow, compute_residual_flow, estimate_camera_flow

HEIGHT = 96
WIDTH = 128
REGION_SIZE = 16
LABELS = np.arange(HEIGHT)[:, None] // REGION_SIZE * (WIDTH // REGION_SIZE) + np.arange(WIDTH) // REGION_SIZE
AREA = np.bincount(LABELS.ravel()).astype(np.float32) / LABELS.size
SQUARE = np.s_[32:64, 48:80]


def create_texture(seed, shape):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(*shape, 3)), (0, 0), 1.5)
    return (128 + 250 * noise).clip(0, 255).astype(np.uint8)


def simulate_flow(camera_motion, object_speed):
    """Return the residual flow of a square on a background. Speeds are rightward pixels per frame."""

    def render_frame(frame_offset):
        pixels = np.roll(create_texture(0, (HEIGHT, WIDTH)), camera_motion * frame_offset, axis=1)
        left = 48 + object_speed * frame_offset
        pixels[32:64, left : left + 32] = create_texture(1, (32, 32))
        return pixels

    return compute_residual_flow(render_frame(0), [(-1, render_frame(-1)), (1, render_frame(1))], WIDTH)


@pytest.mark.parametrize(("camera_motion", "object_speed"), [(0, 3), (3, 0), (-2, 2)])
def test_motion_scores_select_moving_object_for_any_camera_motion(camera_motion, object_speed):
    motion = simulate_flow(camera_motion, object_speed)
    moving_regions = np.flatnonzero(motion.compute_motion_scores(LABELS, AREA) > 0.5)
    assert set(moving_regions) == set(LABELS[SQUARE].ravel())
    expected_flow = np.tile([object_speed - camera_motion, 0], (2, 1))
    assert 2 * motion.flows[:, 24, 32] == pytest.approx(expected_flow, abs=0.4)


@pytest.mark.parametrize("speed", [0, 3])
def test_motion_scores_static_scene_with_panning_camera_are_low(speed):
    assert simulate_flow(speed, speed).compute_motion_scores(LABELS, AREA)[LABELS[SQUARE]].max() < 0.1


def test_estimate_camera_flow_ignores_large_moving_object():
    y, x = np.mgrid[-1:1:90j, -1:1:160j]
    camera_motion = np.stack([3 + 2 * x - y + x * y, -1 + 2 * y + x + y * y], -1).astype(np.float32)
    flow = camera_motion.copy()
    flow[12:78, 20:140] = -4, 2
    assert np.abs(estimate_camera_flow(flow) - camera_motion).max() < 0.05


def test_refine_prior_uncertain_pixel_follows_its_motion():
    flows = np.zeros((1, HEIGHT, WIDTH, 2), np.float16)
    flows[0][SQUARE] = 2, 0
    prior = np.where(flows[0, ..., 0] > 0, 0.9, 0.1).astype(np.float32)
    prior[40, 60] = prior[5, 5] = 0.5
    refined_prior = ResidualFlow(flows).refine_prior(prior)
    assert refined_prior[40, 60] > 0.7 and refined_prior[5, 5] < 0.3
    assert ResidualFlow(0 * flows).refine_prior(prior) == pytest.approx(prior, abs=1e-5)


@pytest.mark.parametrize("shape", [(1, 1), (3, 512), (512, 9), (65, 67), (20, 512)])
def test_compute_residual_flow_any_frame_shapes_give_finite_flow(shape):
    motion = compute_residual_flow(create_texture(0, shape), [(1, create_texture(1, (40, 30)))], 512)
    assert np.isfinite(motion.flows).all() and motion.compute_bins(shape).indices.shape == shape
