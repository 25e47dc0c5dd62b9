"""Tests in Chromium of the page's focus, scroll position and layout, and of concurrent tabs."""

import json
import shutil

import pytest
from playwright.sync_api import expect
from review_browser import PHONE_VIEWPORT
from review_client import CENTER_STROKE, CORNER_STROKE, DISTRACTOR_STROKE

FIRST_IMAGE = "img_00"
SECOND_IMAGE = "img_01"
LANDSCAPE_VIEWPORTS = [{"width": 667, "height": 340}, {"width": 844, "height": 390}]


@pytest.fixture
def multiclass_workspace(workspace_with_distractor):
    """A workspace with a run of two discovered classes."""
    workspace_with_distractor.run_classic_preset("--objects", 2)
    return workspace_with_distractor


def get_scroll_top(tab):
    return tab["scroller"].evaluate("(scroller) => scroller.scrollTop")


def test_typing_class_name_in_class_list_triggers_no_shortcut(multiclass_workspace, start_server):
    server, tab = start_server()
    server.send_request("POST", "/classes", {1: "dog", 2: "person"})
    tab.open_image(FIRST_IMAGE)
    tab["class"].select_option("1")

    tab["class"].focus()
    tab.keyboard.type("person")
    tab.send_key_and_wait("Enter")

    expect(tab["class"]).to_have_value("2")
    assert not server.find_images_with("status")
    tab.keyboard.press("b")
    expect(tab["background"]).to_have_attribute("aria-pressed", "true")


def test_stroke_after_drag_that_selects_page_text_is_saved(workspace_with_run, start_server):
    server, tab = start_server()
    tab.open_image(FIRST_IMAGE)
    start_box = tab["image-name"].bounding_box()
    end_box = tab.page.locator("footer label").bounding_box()
    tab.mouse.move(start_box["x"] + 2, start_box["y"] + 8)
    tab.mouse.down()
    tab.mouse.move(end_box["x"] + 20, end_box["y"] + 8, steps=4)
    tab.mouse.up()
    assert tab.page.evaluate("getSelection().containsNode(canvas)")

    tab.mouse.move(*tab.to_screen_point(4, 4))
    tab.mouse.down()
    tab.page.wait_for_timeout(200)  # Chromium starts dragging a selection only after a delay.
    tab.mouse.move(*tab.to_screen_point(20, 4), steps=8)
    tab.mouse.up()
    tab.wait_until_idle()

    assert server.read_mask(FIRST_IMAGE)[4, 4:20].all()


def test_scroll_position_survives_reload_and_resets_for_changed_list(workspace_with_distractor, start_server):
    server, tab = start_server()
    tab.page.set_viewport_size({"width": 500, "height": 300})
    tab["scroller"].hover()
    tab.mouse.wheel(0, 60)
    tab.page.wait_for_function("() => scroller.scrollTop === 60")
    tab.page.evaluate("() => new Promise(requestAnimationFrame)")

    tab.page.reload()
    tab.page.wait_for_selector(".card")
    assert get_scroll_top(tab) == 60

    server.draw_stroke(FIRST_IMAGE, DISTRACTOR_STROKE)
    tab.propagate_corrections()
    tab.expect_message("changed.")
    assert tab["scroller"].evaluate("(scroller) => scroller.scrollHeight > scroller.clientHeight")
    assert get_scroll_top(tab) == 0


def test_search_for_file_name_with_extension_lists_that_image(workspace, start_server):
    workspace.save_image("photos/img_1042.jpg", workspace.make_scene(4)[0])
    workspace.run_classic_preset()
    _, tab = start_server()
    for search_text in ("img_1042.jpg", "1042.j", "img_1042.png"):
        tab["search"].fill(search_text)
        tab.expect_listed_images("img_1042")
    tab["search"].fill("img_00.jpg")
    tab.expect_listed_images()


def test_propagation_that_changes_few_pixels_reports_them(workspace_with_run, start_server):
    mask = workspace_with_run.read_mask("out/masks/img_01.png")
    mask[0, 0] = True
    workspace_with_run.save_image("out/masks/img_01.png", mask)
    server, tab = start_server()
    server.post_action("accept", FIRST_IMAGE)
    previous_masks = server.read_masks()

    tab.propagate_corrections()

    changed_count = len(server.find_changed_masks(previous_masks))
    assert changed_count > 0
    tab.expect_message("changed only slightly")
    assert tab["message"].text_content().startswith(f"{changed_count} mask")


def test_multiclass_layout_on_phone_has_usable_slider_and_image(multiclass_workspace, start_server):
    server, tab = start_server()
    server.send_request("POST", "/classes", {1: "a class with a long descriptive name", 2: "person"})
    tab.open_image(FIRST_IMAGE)
    for viewport in (PHONE_VIEWPORT, *LANDSCAPE_VIEWPORTS):
        tab.page.set_viewport_size(viewport)
        assert tab["brush"].bounding_box()["width"] >= 60
        assert tab["image"].bounding_box()["height"] >= 200
        for control in tab.page.locator("#editor :is(button, select, input):visible").all():
            expect(control).to_be_in_viewport(ratio=0.99)


def test_undo_in_duplicated_tab_asks_for_confirmation_but_not_after_reload(workspace_with_run, start_server):
    server, tab = start_server()
    tab.open_image(FIRST_IMAGE)
    tab.draw_stroke(CORNER_STROKE)
    # Like Duplicate Tab, window.open copies sessionStorage.
    with tab.page.expect_popup() as popup:
        tab.page.evaluate("() => { open(location.href) }")
    duplicate = popup.value
    expect(duplicate.locator("#undo:visible")).to_be_enabled()

    with duplicate.expect_event("dialog", lambda dialog: dialog.dismiss() or True, timeout=10_000) as event:
        duplicate.locator("#undo").click()
    assert "another tab" in event.value.message
    assert server.find_images_with("status") == {FIRST_IMAGE}

    tab.page.reload()
    tab.expect_open_image(FIRST_IMAGE)
    tab.send_key_and_wait("z")
    assert not server.find_images_with("status")


@pytest.mark.parametrize("has_other_edit", [False, True])
def test_accept_during_own_stroke_succeeds_unless_another_tab_edited(
    workspace_with_run, start_server, has_other_edit
):
    server, tab = start_server()
    tab.open_image(FIRST_IMAGE)
    suspended_routes = []
    tab.page.route("**/draw?*", lambda route: suspended_routes.append(route))
    tab.mouse.click(*tab.to_screen_point(8, 4))
    tab.keyboard.press("a")
    while not suspended_routes:
        tab.page.wait_for_timeout(20)
    if has_other_edit:
        server.draw_stroke(FIRST_IMAGE, CENTER_STROKE)

    suspended_routes[0].continue_()
    tab.wait_until_idle()

    assert server.get_cards()[FIRST_IMAGE]["status"] == ("corrected" if has_other_edit else "accepted")
    assert server.read_mask(FIRST_IMAGE)[4, 8]


def test_undo_propagation_in_one_group_keeps_masks_of_another(workspace_with_distractor, start_server):
    workspace = workspace_with_distractor
    for group in "ab":
        shutil.copytree(workspace / "photos", workspace / "classes" / group)
    workspace.run_cli_expect_success("run", "classes", "-o", "out", "--groups", "--preset", "classic")
    server, tab = start_server()
    for group in "ab":
        server.draw_stroke(f"{group}/{FIRST_IMAGE}", DISTRACTOR_STROKE)
        server.propagate_corrections(group)
    expected_masks = server.read_masks()
    expect(tab["undo-apply"]).to_be_visible()

    tab.page.select_option("#group", "a")
    expect(tab["undo-apply"]).to_be_hidden()
    assert b"other groups" in server.undo_propagation(group="a", status=409)
    assert server.read_masks() == expected_masks
    assert {name[0] for name in server.find_images_with("changed_fraction")} == {"a", "b"}

    for group, expected_groups in (("b", {"b"}), ("a", {"a", "b"})):
        tab.page.select_option("#group", group)
        tab["undo-apply"].click()
        tab.expect_message(f"Undone in {group}")
        assert {name[0] for name in server.find_changed_masks(expected_masks)} == expected_groups


def test_class_names_saved_in_two_tabs_are_both_kept(multiclass_workspace, start_server):
    server, first_tab = start_server()
    tabs = (first_tab, server.open_tab())
    for tab in tabs:
        tab["name-classes"].click()
        expect(tab["class-dialog"]).to_be_visible()

    for index, (tab, name) in enumerate(zip(tabs, ("cow", "bus"), strict=True)):
        tab["class-dialog"].locator("input").nth(index).fill(name)
        tab.send_key_and_wait("Enter")

    manifest = json.loads((multiclass_workspace / "out/run.json").read_text())
    assert manifest["classes"] == {"1": "cow", "2": "bus"}


def test_download_link_after_export_is_invalidated_or_deleted_is_withdrawn(workspace_with_run, start_server):
    server, tab = start_server()
    tab["export"].click()
    for remove_export in (
        lambda: server.draw_stroke(SECOND_IMAGE, CORNER_STROKE),
        (workspace_with_run / "out/coco.json").unlink,
    ):
        tab.page.get_by_role("button", name="coco", exact=True).click()
        expect(tab["download"]).to_be_visible()
        remove_export()
        expect(tab["download"]).to_be_hidden()
        expect(tab["export-status"]).to_contain_text("out of date")
