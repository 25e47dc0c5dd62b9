"""Tests of the mask that is embedded in a scribble PNG."""

import zlib
from base64 import b64encode

import cv2
import numpy as np
import pytest

from cosegment.storage.annotations.alignment import BACKGROUND, FOREGROUND, convert_mask_to_seeds
from cosegment.storage.annotations.embedded_mask import (
    apply_embedded_mask,
    encode_embedded_mask,
    is_low_resolution_mask,
    migrate_embedded_mask,
)
from cosegment.storage.output.directory import encode_mask


def make_scribbles_and_mask(shape):
    """Return scribbles in two corners, and a disk-shaped mask that agrees with them."""
    rows, columns = np.indices(shape) / np.reshape(shape, (2, 1, 1))
    mask = np.hypot(rows - 0.4, columns - 0.6) < 0.3
    mask[0, 0] = True
    scribbles = np.zeros(shape, np.uint8)
    scribbles[0, 0] = FOREGROUND
    scribbles[-1, -1] = BACKGROUND
    return scribbles, mask


def encode_low_resolution_mask(scribbles, mask):
    """Return the text chunk that the first release wrote."""
    resized = cv2.resize(mask.view(np.uint8), (256, 256), interpolation=cv2.INTER_NEAREST_EXACT)
    return f"{zlib.crc32(scribbles.data):08x} " + b64encode(np.packbits(resized > 0).tobytes()).decode()


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 1])
def test_embedded_mask_round_trip_is_exact(fraction):
    scribbles, _ = make_scribbles_and_mask((375, 250))
    mask = np.random.default_rng(0).random((375, 250)) < fraction
    chunk_text = encode_embedded_mask(scribbles, encode_mask(mask))
    assert np.array_equal(apply_embedded_mask(scribbles, chunk_text), convert_mask_to_seeds(mask))
    assert not is_low_resolution_mask(scribbles, chunk_text)


def test_stale_or_corrupt_embedded_mask_is_ignored():
    scribbles, mask = make_scribbles_and_mask((30, 40))
    chunk_text = encode_embedded_mask(scribbles, encode_mask(mask))
    edited = np.roll(scribbles, 1)
    assert np.array_equal(apply_embedded_mask(edited, chunk_text), edited)
    wrong_size_text = encode_embedded_mask(scribbles, encode_mask(mask[1:]))
    for invalid_text in (
        chunk_text[:40],
        chunk_text[:-100],
        chunk_text + "é",
        "",
        "a comment",
        wrong_size_text,
    ):
        assert np.array_equal(apply_embedded_mask(scribbles, invalid_text), scribbles)


@pytest.mark.parametrize("shape", [(30, 40), (375, 250), (900, 2000)])
def test_low_resolution_mask_is_approximate_until_migrated(shape):
    scribbles, mask = make_scribbles_and_mask(shape)
    chunk_text = encode_low_resolution_mask(scribbles, mask)
    assert is_low_resolution_mask(scribbles, chunk_text)
    assert np.mean(apply_embedded_mask(scribbles, chunk_text) != convert_mask_to_seeds(mask)) < 0.005
    recomputed_mask = scribbles == FOREGROUND
    uncorrected_mask = mask & (scribbles == 0)
    for current_mask, is_applied in (mask, False), (recomputed_mask, True):
        migrated_text = migrate_embedded_mask(scribbles, chunk_text, encode_mask(current_mask), is_applied)
        assert np.array_equal(
            apply_embedded_mask(scribbles, migrated_text), convert_mask_to_seeds(current_mask)
        )
    assert migrate_embedded_mask(scribbles, chunk_text, encode_mask(recomputed_mask), False) == chunk_text
    for invalid_png in encode_mask(uncorrected_mask), b"not a mask":
        assert migrate_embedded_mask(scribbles, chunk_text, invalid_png, True) == chunk_text
