"""Visual words: k-means over a bounded sample of descriptors."""

from itertools import islice

import numpy as np
import scipy.sparse as sp
from toolz import unique

MAX_DESCRIPTOR_SAMPLES = 12_000  # Several tens for each of 300 words, for any number of images.
KMEANS_ITERATIONS = 8  # Words need only be distinct and cover the sample, so k-means need not converge.


def sample_descriptors(descriptors: np.ndarray, max_count: int) -> np.ndarray:
    """Return a seeded random sample of at most `max_count` rows from `descriptors` (..., C)."""
    rows = descriptors.reshape(-1, descriptors.shape[-1])
    return rows[np.random.default_rng(0).permutation(len(rows))[:max_count]]


def fit_visual_words(descriptors: np.ndarray, word_count: int) -> np.ndarray:
    """Fit words (word_count, C) by Lloyd's algorithm. With too few distinct descriptors, words repeat."""
    sample = sample_descriptors(descriptors, MAX_DESCRIPTOR_SAMPLES).astype(np.float32, copy=False)
    # Initialize from distinct rows, or the identical descriptors of flat areas would take many words.
    distinct_rows = unique(range(len(sample)), key=lambda row: sample[row].tobytes())
    words = sample[np.resize(list(islice(distinct_rows, word_count)), word_count)]
    for _ in range(KMEANS_ITERATIONS):
        assignments = assign_visual_words(sample, words)
        membership = sp.csr_array((np.ones(len(sample), np.float32), (assignments, np.arange(len(sample)))))
        nonempty = np.unique(assignments)
        words[nonempty] = membership[nonempty] @ sample / membership[nonempty].sum(1)[:, None]
    return words


def assign_visual_words(descriptors: np.ndarray, words: np.ndarray) -> np.ndarray:
    """Return the index of the nearest word for each of `descriptors` (..., C)."""
    scores = descriptors.reshape(-1, words.shape[1]) @ words.T
    scores -= (words**2).sum(1) / 2
    return scores.argmax(1).reshape(descriptors.shape[:-1])
