"""Handcrafted descriptors: dense SIFT (Lowe, 2004) and GIST (Oliva and Torralba, 2001)."""

from functools import cache

import cv2
import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from cosegment.tasks.numerics.arrays import downsample_to_max_size, normalize_l2

# Both descriptors have a 4 × 4 grid of cells with 8 orientations each.
CELLS_PER_AXIS = 4
ORIENTATION_COUNT = 8
SIFT_CELL_SIZE = 4  # Pixels; also the descriptor stride, so that each superpixel contains several.
SIFT_MAX_IMAGE_SIZE = 320  # Pixels on the longer edge, so that a cell has the same scale in every image.
SIFT_SMOOTHING_SIGMA = 0.7  # Pixels.
SIFT_GRADIENT_OFFSET = 0.1  # Gray levels per pixel added to each bin, so that noise in flat areas is ignored.
SIFT_MAX_COMPONENT = 0.2  # Lowe's limit on the entries of a unit descriptor, so that no edge dominates.
GIST_IMAGE_SIZE = 64  # Edge length of the square input, in pixels.
GIST_FREQUENCIES = (0.3, 0.16, 0.087, 0.047)  # Cycles per pixel.
GIST_CONTRAST_OFFSET = 0.2  # Log intensity added to the local contrast, so that noise is not amplified.


def compute_dense_sift(image: np.ndarray) -> np.ndarray:
    """Compute upright SIFT descriptors on a regular grid.

    Neighboring descriptors share cells, so each cell's histogram is computed once.

    Parameters
    ----------
    image : ndarray of shape (H, W, 3)
        uint8 RGB.

    Returns
    -------
    ndarray of shape (h, w, 128)
    """
    gray = cv2.cvtColor(downsample_to_max_size(image, SIFT_MAX_IMAGE_SIZE), cv2.COLOR_RGB2GRAY)
    gray = cv2.GaussianBlur(gray.astype(np.float32), (0, 0), SIFT_SMOOTHING_SIGMA)
    gradient_x = cv2.Sobel(gray, -1, 1, 0, ksize=1, scale=0.5)
    gradient_y = cv2.Sobel(gray, -1, 0, 1, ksize=1, scale=0.5)
    magnitude = np.hypot(gradient_x, gradient_y)
    angle = np.arctan2(gradient_y, gradient_x) * (ORIENTATION_COUNT / (2 * np.pi))
    rows, columns = (max(length // SIFT_CELL_SIZE, 1) for length in gray.shape)
    cells = np.empty((rows, columns, ORIENTATION_COUNT), np.float32)
    for orientation in range(ORIENTATION_COUNT):
        difference = np.abs(angle - (orientation - ORIENTATION_COUNT // 2))
        votes = magnitude * (1 - np.minimum(difference, ORIENTATION_COUNT - difference)).clip(0)
        votes = cv2.blur(votes, (SIFT_CELL_SIZE + 1, SIFT_CELL_SIZE + 1))
        cells[..., orientation] = cv2.resize(votes, (columns, rows), interpolation=cv2.INTER_AREA)

    # A window of an even number of cells is centered on a cell corner, so shift the cells by half a stride.
    padding = (CELLS_PER_AXIS // 2,) * 2
    cells = np.pad(cells, (padding, padding, (0, 0)), mode="edge")
    cells = (cells[1:, 1:] + cells[1:, :-1] + cells[:-1, 1:] + cells[:-1, :-1]) / 4
    windows = sliding_window_view(cells, (CELLS_PER_AXIS, CELLS_PER_AXIS), (0, 1))
    descriptors = windows.reshape(rows, columns, -1)
    return np.minimum(normalize_l2(descriptors + SIFT_GRADIENT_OFFSET), SIFT_MAX_COMPONENT)


def compute_gist(image: np.ndarray) -> np.ndarray:
    """Return the GIST descriptor (512,) of a uint8 RGB image: Gabor energy per cell, of unit length."""
    thumbnail = cv2.resize(image, (GIST_IMAGE_SIZE, GIST_IMAGE_SIZE), interpolation=cv2.INTER_AREA)
    log_intensity = np.log1p(cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY).astype(np.float32))
    sigma = GIST_IMAGE_SIZE / 16
    detail = log_intensity - cv2.GaussianBlur(log_intensity, (0, 0), sigma)
    local_contrast = np.sqrt(cv2.GaussianBlur(detail**2, (0, 0), sigma))
    detail = detail / (GIST_CONTRAST_OFFSET + local_contrast)
    energy = np.abs(scipy.fft.ifft2(scipy.fft.fft2(detail) * _build_gabor_bank()))
    cell_size = GIST_IMAGE_SIZE // CELLS_PER_AXIS
    descriptor = energy.reshape(-1, CELLS_PER_AXIS, cell_size, CELLS_PER_AXIS, cell_size).mean((2, 4)).ravel()
    return descriptor / (np.linalg.norm(descriptor) + np.float32(1e-3))


@cache
def _build_gabor_bank() -> np.ndarray:
    """Return the frequency response of each filter, with the bandwidths of Oliva and Torralba."""
    axis = scipy.fft.fftfreq(GIST_IMAGE_SIZE)
    plane = axis + 1j * axis[:, None]
    rotations = np.exp(1j * np.pi * np.arange(ORIENTATION_COUNT) / ORIENTATION_COUNT)
    responses = [
        np.exp(-3.5 * (np.abs(plane) / frequency - 1) ** 2 - 2 * np.pi * np.angle(plane * rotation) ** 2)
        for frequency in GIST_FREQUENCIES
        for rotation in rotations
    ]
    return np.array(responses, np.float32)
