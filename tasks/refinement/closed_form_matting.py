"""Closed-form matting (Levin, Lischinski and Weiss, 2008), in which α is locally linear in color."""

import cv2
import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import cg

WINDOW_SIZE = 3  # Width and height of a window, in pixels.
COVARIANCE_EPSILON = 0.25  # Ridge of a window's fit, in squared 8-bit levels. Smaller variation is rounding.
DATA_TERM_WEIGHT = 1e-3  # Weight of the initial α, which decides where color is uninformative.
MAX_CG_ITERATIONS = 150  # Enough conjugate gradient iterations to propagate across the unknown band.
CG_TOLERANCE = 1e-3  # Relative residual at which conjugate gradients stop.


def estimate_alpha_closed_form(image: np.ndarray, alpha: np.ndarray, unknown_mask: np.ndarray) -> np.ndarray:
    """Minimize αᵀLα + λ‖α − α₀‖², where L is the matting Laplacian and λ is `DATA_TERM_WEIGHT`.

    Parameters
    ----------
    image : ndarray of shape (h, w, 3), dtype uint8
        RGB image.
    alpha : ndarray of shape (h, w)
        Initial opacity α₀, from 0 to 1.
    unknown_mask : ndarray of shape (h, w), dtype bool
        Pixels to solve for. The others keep their initial opacity.

    Returns
    -------
    ndarray of shape (h, w)
        Opacity, which is not clipped to [0, 1].
    """
    unknown_indices = np.flatnonzero(unknown_mask)
    solution = alpha.flatten()
    laplacian_rows = _build_matting_laplacian(image, unknown_mask)[unknown_indices]
    data_term = DATA_TERM_WEIGHT * sp.eye_array(len(unknown_indices), dtype=np.float32)
    system = laplacian_rows[:, unknown_indices] + data_term
    preconditioner = sp.diags_array(1 / system.diagonal())
    residual = -(laplacian_rows @ solution)
    correction, _ = cg(system, residual, rtol=CG_TOLERANCE, maxiter=MAX_CG_ITERATIONS, M=preconditioner)
    solution[unknown_indices] += correction
    return solution.reshape(alpha.shape)


def _build_matting_laplacian(image: np.ndarray, unknown_mask: np.ndarray) -> sp.csr_array:
    """Return the matting Laplacian, of shape (h·w, h·w), of the windows that contain an unknown pixel."""
    footprint = np.ones((WINDOW_SIZE, WINDOW_SIZE), np.uint8)
    has_unknown = cv2.dilate(unknown_mask.view(np.uint8), footprint, anchor=(0, 0))
    corner_coordinates = np.nonzero(has_unknown[: 1 - WINDOW_SIZE, : 1 - WINDOW_SIZE])
    corner_indices = np.ravel_multi_index(corner_coordinates, unknown_mask.shape)
    offsets = np.add.outer(np.arange(WINDOW_SIZE) * unknown_mask.shape[1], np.arange(WINDOW_SIZE)).ravel()
    pixel_indices = (corner_indices[:, None] + offsets).astype(np.int32)
    window_area = len(offsets)

    colors = image.reshape(-1, 3)[pixel_indices].astype(float)
    colors -= colors.mean(axis=1, keepdims=True)
    hat_matrices = colors @ np.linalg.inv(colors.mT @ colors + COVARIANCE_EPSILON * np.eye(3)) @ colors.mT
    values = np.subtract(np.eye(window_area) - 1 / window_area, hat_matrices, dtype=np.float32)
    rows = np.repeat(pixel_indices, window_area, axis=1).ravel()
    columns = np.tile(pixel_indices, window_area).ravel()
    return sp.csr_array((values.ravel(), (rows, columns)), shape=(unknown_mask.size, unknown_mask.size))
