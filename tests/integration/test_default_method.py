"""The default preset, end to end, on the demo images and on a few benchmark classes."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms
from skimage import data

import cosegment
from cosegment.demo_dataset import generate_demo_images
from cosegment.output.manifest import Manifest


def compute_iou(actual, expected):
    """Return the IoU of two boolean masks, in percent."""
    return 100 * (actual & expected).sum() / (actual | expected).sum()


@pytest.fixture(scope="module")
def store(backbone_weights, tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def images():
    return {name: pixels for name, pixels, _ in generate_demo_images()}


@pytest.fixture(scope="module")
def ground_truth():
    return {name: mask for name, _, mask in generate_demo_images()}


@pytest.fixture(scope="module")
def baseline_result(images, store):
    return cosegment.segment(images, store=store, workers=2)


def test_segment_with_salient_distractors_finds_common_object(baseline_result, ground_truth):
    assert min(compute_iou(baseline_result.masks[name], mask) for name, mask in ground_truth.items()) > 95


def test_segment_with_other_workers_names_and_order_gives_identical_masks(baseline_result, images):
    new_names = {name: name.upper()[::-1] for name in images}
    result = cosegment.segment({new_names[name]: images[name] for name in reversed(images)}, workers=1)
    assert all(np.array_equal(result.masks[new_names[name]], baseline_result.masks[name]) for name in images)


def test_segment_with_outlier_image_empties_its_mask_unless_all_present(images, store):
    all_images = images | {"outlier": data.astronaut()}
    result = cosegment.segment(all_images, store=store)
    assert [name for name, image in result.photos.items() if not image.found] == ["outlier"]
    assert not result.masks["outlier"].any()
    assert cosegment.segment(all_images, store=store, settings={"all_present": True}).masks["outlier"].any()


@pytest.mark.parametrize("neighbor_count", [0, 2])
def test_linear_refinement_changes_only_linked_images(store, neighbor_count):
    images = {"cat": data.chelsea(), "cup": data.coffee(), "astronaut": data.astronaut()}

    def segment_with_refinement(weight):
        settings = {"neighbours": neighbor_count, "sharpening": weight}
        return cosegment.segment(images, store=store, settings=settings).masks

    unrefined_masks = segment_with_refinement(0)
    refined_masks = segment_with_refinement(1)
    assert any((unrefined_masks[name] != refined_masks[name]).any() for name in images) == bool(
        neighbor_count
    )


def test_segment_with_inverted_mask_returns_backgrounds_and_reuses_maps(
    baseline_result, images, ground_truth, store
):
    result = cosegment.segment(images, masks={"lawn": ~ground_truth["lawn"]}, store=store)
    assert min(compute_iou(result.masks[name], ~ground_truth[name]) for name in images) > 95
    assert result.seconds["features"] == result.seconds["functional_maps"] == 0


def test_segment_with_empty_mask_empties_only_that_image(images, ground_truth, store):
    masks = cosegment.segment(images, masks={"moon": np.zeros_like(ground_truth["moon"])}, store=store).masks
    assert not masks["moon"].any()
    assert min(compute_iou(masks[name], ground_truth[name]) for name in images if name != "moon") > 80


@pytest.mark.parametrize("histogram", ["l2", "scale-free"])
def test_segment_with_histogram_coupling_keeps_foreground_and_records_energy(
    images, ground_truth, store, tmp_path, histogram
):
    masks = cosegment.segment(images, tmp_path, store=store, settings={"histogram": histogram}).masks
    assert min(compute_iou(masks[name], ground_truth[name]) for name in images) > 90
    walk_metrics = Manifest.load(tmp_path).walk[""]
    assert walk_metrics.get("lower_bound", 0) <= walk_metrics["energy"]
    assert ("lower_bound" in walk_metrics) == (histogram == "scale-free")


def test_segment_with_backbone_and_admm_matches_cvxpy(images, store):
    subset = dict(list(images.items())[:4])

    def segment_with_solver(solver):
        settings = {"basis_size": 20, "probes": 48, "map_rounds": 1, "map_solver": solver}
        return cosegment.segment(subset, store=store, settings=settings).masks

    admm_masks = segment_with_solver("admm")
    cvxpy_masks = segment_with_solver("cvxpy")
    assert min(compute_iou(admm_masks[name], cvxpy_masks[name]) for name in subset) > 95


def test_segment_with_each_file_format_matches_original_mask(baseline_result, images, store, tmp_path):
    image = Image.fromarray(images["tiles"])
    grayscale = image.convert("L")
    rotated = image.transpose(Image.Transpose.ROTATE_90)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Undoes the rotation.
    icc_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    variants = {
        "progressive.jpg": (image, {"progressive": True}),
        "cmyk.jpg": (image.convert("CMYK"), {}),
        "multiframe.mpo": (image, {"save_all": True, "append_images": [rotated]}),
        "profile.JPEG": (image, {"icc_profile": icc_profile, "quality": 90}),
        "rotated-jpeg.jpg": (rotated, {"exif": exif}),
        "rotated-tiff.tiff": (rotated, {"exif": exif}),
        "lossy.webp": (image, {}),
        "small.avif": (image, {}),
        "palette.gif": (image, {}),
        "alpha.png": (image.convert("RGBA"), {}),
        "plain.bmp": (image, {}),
        "gray.png": (grayscale, {}),
        "gray-jpeg.jpg": (grayscale, {}),
        "gray-16-bit.png": (Image.fromarray(np.asarray(grayscale, np.uint16) * 257), {}),
    }
    for name, (variant, save_options) in variants.items():
        variant.save(tmp_path / name, **save_options)

    masks = cosegment.segment(images | {name: tmp_path / name for name in variants}, store=store).masks
    for name in variants:
        expected = masks["gray.png"] if "gray" in name else baseline_result.masks["tiles"]
        assert compute_iou(masks[name], expected) >= 95, name


def test_segment_with_tiny_blank_and_thin_images_returns_all_masks(images, store):
    degenerate_images = {
        "dot": np.zeros((1, 1, 3), np.uint8),
        "blank": np.full((40, 60, 3), 200, np.uint8),
        "strip": np.tile(images["lawn"][200:202], (1, 5, 1)),
    }
    datasets = [
        degenerate_images,
        degenerate_images | {"lawn": images["lawn"]},
        {"dot": degenerate_images["dot"]},
    ]
    for dataset in datasets:
        masks = cosegment.segment(dataset, store=store, preset="fast").masks
        for name, pixels in dataset.items():
            assert masks[name].shape == pixels.shape[:2]


@pytest.mark.parametrize(
    ("name", "min_unsupervised_iou", "min_supervised_iou"),
    [("icoseg/taj-mahal", 84, 84), ("icoseg/kite-panda", 95, 95), ("icoseg/skating", 89, 90)],
)
def test_segment_on_small_benchmark_class_reaches_iou(
    shared_data, store, tmp_path, name, min_unsupervised_iou, min_supervised_iou
):
    image_directory = shared_data / name / "images"
    ground_truth_directory = shared_data / name / "truth"
    mask_path = min(ground_truth_directory.iterdir())
    for masks, min_iou in (None, min_unsupervised_iou), ({mask_path.stem: mask_path}, min_supervised_iou):
        cosegment.segment(image_directory, tmp_path, masks=masks, store=store)
        assert cosegment.evaluate(tmp_path, ground_truth_directory).mean.j >= min_iou


def test_segment_with_scribbles_on_grass_returns_grass_not_cows(shared_data, store):
    directory = shared_data / "msrc/cow"
    names = [f"5_{number}_s" for number in range(1, 9)]
    images = {name: np.asarray(Image.open(directory / f"images/{name}.png").convert("RGB")) for name in names}
    cow_masks = {name: np.asarray(Image.open(directory / f"truth/{name}.png")) > 127 for name in names}
    dense_seeds = np.where(cow_masks[names[0]], 2, 1)  # The cow is background, and the grass is foreground.
    scribbles = np.zeros(dense_seeds.shape, np.uint8)
    scribbles[::40] = dense_seeds[::40]
    scribbles[:, ::40] = dense_seeds[:, ::40]
    masks = cosegment.segment(images, scribbles={names[0]: scribbles}, store=store).masks
    assert np.mean([compute_iou(masks[name], ~cow_masks[name]) for name in names[1:]]) > 80
