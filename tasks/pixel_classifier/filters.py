"""Multi-scale filter responses: the classifier's inputs at pixel resolution.

Every response is local and invariant to rotation. A tile therefore gives the same values as the whole image,
and a few annotated images cover all orientations.
"""

import cv2
import numpy as np

DERIVATIVE_SIGMAS = (0.7, 1.4, 2.8, 5.6, 11.2)  # Pixels; octaves from a hairline to a token's patch.
CONTEXT_SIGMA = 16.0  # Pixels; the neighborhood that defines local brightness and contrast.
RANGE_WINDOWS = (7, 19, 51)  # Pixels; windows in which a pixel is located between minimum and maximum.
TEXTURE_SIGMAS = (2.0, 6.0)  # Pixels; neighborhoods over which the energy of fine detail is averaged.
NOISE_LEVEL = 1.0  # Gray levels; a lower contrast is quantization noise.
BLACK_LEVEL = 4.0  # Gray levels; keeps the logarithm of a dark pixel finite.
MAX_DIRECT_SIGMA = 3.0  # Pixels; a wider Gaussian is applied at reduced resolution.
# Indices of the band-pass and derivative responses below the widest scale. They are 0 in a flat area.
STRUCTURE_RESPONSES = slice(0, 4 * (len(DERIVATIVE_SIGMAS) - 1))


def compute_filter_responses(rgb: np.ndarray) -> np.ndarray:
    """Compute the responses of the filter bank.

    Intensity responses are divided by the local contrast, so they depend little on exposure.

    Parameters
    ----------
    rgb : ndarray of shape (H, W, 3), uint8

    Returns
    -------
    ndarray of shape (n_filters, H, W), float32
    """
    gray = cv2.cvtColor(rgb.astype(np.float32), cv2.COLOR_RGB2GRAY)
    local_mean = apply_gaussian(gray, CONTEXT_SIGMA)
    deviation = gray - local_mean
    contrast = np.sqrt(apply_gaussian(deviation**2, CONTEXT_SIGMA) + NOISE_LEVEL**2)

    responses = []
    for sigma in DERIVATIVE_SIGMAS:
        smoothed = apply_gaussian(gray, sigma)
        responses.append((smoothed - local_mean) / contrast)
        responses += [derivative / contrast for derivative in compute_derivatives(smoothed, sigma)]

    denoised = apply_gaussian(gray, 1.0)
    for window in RANGE_WINDOWS:
        kernel = np.ones((window, window), np.uint8)
        minimum = apply_gaussian(cv2.erode(denoised, kernel), window / 8)
        maximum = apply_gaussian(cv2.dilate(denoised, kernel), window / 8)
        extent = maximum - minimum + 2 * NOISE_LEVEL
        responses += [(denoised - minimum) / extent, np.log(extent / contrast)]

    detail_energy = (gray - denoised) ** 2 + NOISE_LEVEL**2 / 10
    responses += [np.log(apply_gaussian(detail_energy, sigma) / contrast**2) for sigma in TEXTURE_SIGMAS]
    responses += [deviation / contrast, np.log(contrast)]
    responses += [np.log(denoised + BLACK_LEVEL), np.log(local_mean + BLACK_LEVEL)]

    for channel in cv2.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2Lab))[1:]:
        chroma = (channel.astype(np.float32) - 128) / 16
        fine = apply_gaussian(chroma, 1.0)
        context = apply_gaussian(chroma, CONTEXT_SIGMA)
        responses += [fine, fine - context, apply_gaussian(chroma, 4.0) - context]
    return np.array(responses)


def apply_gaussian(image: np.ndarray, sigma: float) -> np.ndarray:
    """Smooth a float32 image of shape (H, W), in a time that does not grow with `sigma`."""
    if sigma <= MAX_DIRECT_SIGMA:
        return cv2.GaussianBlur(image, (0, 0), sigma)
    # The two pyramid steps contribute a variance of 1 each.
    coarse = apply_gaussian(cv2.pyrDown(image), (sigma**2 - 2) ** 0.5 / 2)
    return cv2.pyrUp(coarse)[: image.shape[0], : image.shape[1]]


def compute_derivatives(smoothed: np.ndarray, sigma: float) -> list[np.ndarray]:
    """Return the gradient magnitude times `sigma`, and the Hessian's eigenvalues times `sigma`²."""
    dx, dy = (cv2.Sobel(smoothed, -1, x, y, scale=sigma / 8) for x, y in ((1, 0), (0, 1)))
    dxx, dyy, dxy = (cv2.Sobel(smoothed, -1, x, y, scale=sigma**2 / 4) for x, y in ((2, 0), (0, 2), (1, 1)))
    half_trace = (dxx + dyy) / 2
    half_gap = cv2.magnitude((dxx - dyy) / 2, dxy)
    return [cv2.magnitude(dx, dy), half_trace + half_gap, half_trace - half_gap]
