"""The chain from a pixel prior, through the random walk, to a full-resolution mask.

Bounding boxes and review edits call `segment_pixels`. The stages of a run couple the walks of several images
before upsampling, so they call its two steps separately.
"""

from collections.abc import Callable, Iterable

import numpy as np

from cosegment.tasks.refinement.upsampling import upsample_mask

# Maps a uint8 image (h, w, 3) and n priors (h, w) to the random walker potentials (h, w) of each prior.
type PriorSolver = Callable[[np.ndarray, Iterable[np.ndarray | None]], list[np.ndarray]]


def segment_pixels(
    image: np.ndarray, working_image: np.ndarray, prior: np.ndarray | None, solve: PriorSolver
) -> tuple[np.ndarray, np.ndarray]:
    """Solve the random walk for a prior, and upsample its potentials.

    Parameters
    ----------
    image : ndarray of shape (H, W, 3), uint8
        Full-resolution image.
    working_image : ndarray of shape (h, w, 3), uint8
        The same image at working resolution.
    prior : ndarray of shape (h, w) or None
        Foreground probability of each pixel, or None if only seeds constrain the walk.
    solve : callable
        Random walker.

    Returns
    -------
    mask : ndarray of shape (H, W), bool
    potentials : ndarray of shape (h, w)
    """
    (potentials,) = solve(working_image, [prior])
    return upsample_mask(potentials, image), potentials
