"""The overlays and the HTML report."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from cosegment.output import report
from cosegment.output.manifest import Manifest
from cosegment.tasks.instances.extraction import Instances

NAME_WITH_MARKUP = '<img src=x onerror="document.title=1"> 50% #1 {{7*7}}'


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium_path = shutil.which("chromium")
    if not chromium_path:
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium_path, args=["--disable-background-networking"])


def test_render_overlay_keeps_foreground_dims_background_and_draws_contour():
    mask = np.zeros((40, 40), bool)
    mask[10:30, 10:30] = True
    pixels = np.full((40, 40, 3), 200, np.uint8)
    overlay = np.asarray(
        report.render_overlay(pixels, Instances.from_components(mask, 1, 1), tint_classes=False)
    )
    assert (overlay[20, 20] == 200).all()
    assert (overlay[2, 2] < 100).all()
    assert tuple(overlay[10, 20]) == report.CONTOUR_COLOR


def test_report_offline_sorts_by_confidence_and_escapes_names(workspace_with_run, browser):
    output = workspace_with_run / "out"
    manifest = Manifest.load(output)
    images = (
        replace(manifest.photos[0], confidence=0.9),
        replace(manifest.photos[1], confidence=0.2, name=NAME_WITH_MARKUP),
        replace(manifest.photos[2], confidence=0.5, found=False),
        replace(manifest.photos[3], mask=None, skipped=f"{NAME_WITH_MARKUP}: truncated"),
    )
    (output / "masks/img_01.png").rename(output / f"masks/{NAME_WITH_MARKUP}.png")
    (output / "report.html").write_bytes(report.render_report(replace(manifest, photos=images), output, None))

    page = browser.new_page(offline=True, viewport={"width": 375, "height": 700})
    page.goto((output / "report.html").as_uri(), wait_until="networkidle")
    assert page.locator("figcaption a").all_text_contents() == [NAME_WITH_MARKUP, "img_02", "img_00"]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [96] * 3
    assert page.locator("figure:has(.absent) figcaption a").all_text_contents() == ["img_02"]
    assert f"{NAME_WITH_MARKUP}: truncated" in page.locator(".skipped").inner_text()
    page.click("summary")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    page.locator("figcaption a").first.click()
    page.wait_for_function("document.contentType == 'image/png'")


def test_report_above_card_limit_shows_lowest_confidence_and_counts_all(workspace_with_run):
    output = workspace_with_run / "out"
    manifest = Manifest.load(output)
    image_count = report.MAX_CARD_COUNT + 5
    images = tuple(
        replace(manifest.photos[0], name=f"n{index}.", confidence=1 - index / image_count)
        for index in range(image_count)
    )
    html = report.render_report(replace(manifest, photos=images), output, None).decode()
    assert html.count("<figure>") == report.MAX_CARD_COUNT
    assert f"<dd>{image_count}</dd>" in html
    assert "n5." in html
    assert "n4." not in html
    assert f"The {report.MAX_CARD_COUNT} with the lowest confidence" in html
