import numpy as np
import pytest
from skimage.draw import disk

from cosegment.tasks.pixel_classifier.segmentation import PixelPrediction, blend_tiles
from cosegment.tasks.pixel_classifier.tiling import (
    Tile,
    WorkingScale,
    measure_thickness,
    select_working_scale,
)

SCALE = WorkingScale(factor=1.0, tile_size=320, thickness=5.0)


@pytest.mark.parametrize("seed", range(8))
def test_blend_tiles_crops_of_one_prediction_reproduce_it(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.permutation([rng.integers(1, 700), rng.integers(700, 1000)]).tolist())
    arrays = rng.integers(0, 256, (4, *shape), np.uint8)
    expected = [*arrays[:3], arrays[3].view(np.int8)]
    tiles = SCALE.compute_tiles(shape, (512, 512))
    blended = blend_tiles(((tile, PixelPrediction(*map(tile.crop, expected))) for tile in tiles), shape)
    assert len(tiles) > 1 and all(max(tile.shape) <= SCALE.tile_size for tile in tiles)
    np.testing.assert_array_equal(list(vars(blended).values()), expected)


def test_blend_tiles_disagreeing_tiles_leave_no_step():
    tiles = SCALE.compute_tiles((100, 700), (73, 512))
    predictions = [
        PixelPrediction(
            *np.full((3, *tile.shape), 255 * (index % 2), np.uint8), np.zeros(tile.shape, np.int8)
        )
        for index, tile in enumerate(tiles)
    ]
    potentials = blend_tiles(zip(tiles, predictions, strict=True), (100, 700)).potentials.astype(int)
    assert np.ptp(potentials) == 255 and np.abs(np.diff(potentials)).max() <= 6


def test_compute_tiles_working_image_suffices_gives_one_tile():
    assert SCALE.compute_tiles((600, 300), (512, 256)) == [Tile(0, 0, (512, 256), (512, 256))]


def test_resample_coarse_image_matches_crop_of_enlarged_image():
    coarse = np.arange(12, dtype=np.uint8).reshape(3, 4)
    tile = Tile(7, 12, (20, 25), (30, 40))
    np.testing.assert_array_equal(tile.resample(coarse), tile.crop(coarse.repeat(10, 0).repeat(10, 1)))


def test_measure_thickness_line_and_disk_give_width_and_radius():
    line, circle = np.zeros((2, 200, 200), bool)
    line[50:56] = True
    circle[disk((100, 100), 40)] = True
    assert measure_thickness(line) == pytest.approx(6, rel=0.1)
    assert measure_thickness(circle) == pytest.approx(40, rel=0.25)


@pytest.mark.parametrize(("thickness", "factor"), [(400, 0), (60, 0.256), (20, 0.5), (3, 1)])
def test_select_working_scale_thinner_objects_get_higher_resolution(thickness, factor):
    assert select_working_scale([thickness], [(1500, 2000)], 512).factor == pytest.approx(factor)
