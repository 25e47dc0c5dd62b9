"""End-to-end tests of the review page in Chromium."""

import csv
import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect
from review_browser import PHONE_VIEWPORT, ReviewTab
from review_client import CENTER_STROKE, CORNER_STROKE, DISTRACTOR_STROKE, ReviewClient

import cosegment
from cosegment.storage.images.label_png import VOC_PALETTE, read_embedded_class_names
from cosegment.storage.output.directory import OutputDirectory

MARKUP_NAME = '<img src=x onerror="document.title=1"> 50% #1 {{7*7}}'
IMAGE_LIST_URL_PATTERN = "**/images?since=*"
FIRST_IMAGE = "img_00"
SECOND_IMAGE = "img_01"
THIRD_IMAGE = "img_02"

# Pointer paths, as lists of (x, y), on the first image of `workspace_with_distractor`.
DISC_CLICK = [[30, 32]]
SQUARE_CLICK = [[78, 16]]
BACKGROUND_CLICK = [[8, 64]]
LINE_THROUGH_DISC = [[38, 6], [38, 60]]
LINE_INSIDE_DISC = [[28, 32], [48, 32]]
BOX_AROUND_SQUARE = [[68, 6], [90, 26]]


@pytest.fixture
def start_review_command(workspace, browser_context):
    """A function that starts `cosegment review`, and returns its process with a tab at the printed URL."""
    arguments = [sys.executable, "-m", "cosegment", "review", workspace / "out", "--no-browser"]
    processes = []

    def start_process():
        process = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        processes.append(process)
        url = process.stdout.readline().strip()
        return process, ReviewTab(browser_context.new_page(), url)

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()


def read_masks(workspace):
    """Return the bytes of each mask array, by file name."""
    return {name: workspace.read_mask(f"out/masks/{name}").tobytes() for name in workspace.list_masks()}


def read_output_files(workspace):
    """Return the contents of the result and scribble files, by path."""
    directories = ("masks", "classes", "instances", "scribbles")
    return {path: path.read_bytes() for name in directories for path in workspace.path.glob(f"out/{name}/*")}


def read_labels_at(workspace, directory, *points):
    """Return the values at `points` (x, y) of the first image's label map in `directory`."""
    label_map = np.asarray(Image.open(workspace / f"out/{directory}/{FIRST_IMAGE}.png"))
    return [int(label_map[y, x]) for x, y in points]


def read_instance_ids(workspace):
    """Return the instance IDs of the disc's left half, its right half, and the square."""
    return read_labels_at(workspace, "instances", *LINE_INSIDE_DISC, *SQUARE_CLICK)


def read_class_ids(workspace):
    """Return the class IDs of the disc and the square."""
    return read_labels_at(workspace, "classes", *DISC_CLICK, *SQUARE_CLICK)


def read_class_names(workspace):
    """Return the class names of the disc and the square."""
    names = json.loads((workspace / "out/run.json").read_text())["classes"]
    return [names[str(class_id)] for class_id in read_class_ids(workspace)]


def test_review_command_supports_draw_propagate_undo_restart_and_export(
    workspace_with_distractor, start_review_command
):
    workspace = workspace_with_distractor
    process, tab = start_review_command()
    original_masks = read_masks(workspace)
    tab.open_image(FIRST_IMAGE)
    original_contour = tab.get_contour()
    tab.draw_stroke(CENTER_STROKE)
    assert tab.get_contour() != original_contour
    assert not workspace.read_mask("out/masks/img_00.png")[32, 40]
    tab.send_key_and_wait("z")
    assert tab.get_contour() == original_contour
    assert read_masks(workspace) == original_masks

    tab.draw_stroke(DISTRACTOR_STROKE)
    corrected_masks = read_masks(workspace)
    corrected_contour = tab.get_contour()
    tab.send_key_and_wait("Escape")
    expect(tab["pending"]).to_contain_text("1 image corrected")
    tab.keyboard.press("Enter")
    tab.expect_message("changed.")
    changed_files = {name for name, mask in read_masks(workspace).items() if mask != corrected_masks[name]}
    listed_files = {f"{name}.png" for name in tab.page.locator(".card:has(.changed) bdi").all_text_contents()}
    assert listed_files
    assert listed_files <= changed_files
    assert "img_00.png" not in changed_files
    tab.keyboard.press("u")
    tab.expect_message("Undone")
    assert read_masks(workspace) == corrected_masks

    tab.open_image(SECOND_IMAGE)
    tab.send_key_and_wait("n")
    expect(tab["pending"]).to_contain_text("2 images corrected")
    process.kill()
    process, tab = start_review_command()
    expect(tab.locate_card(SECOND_IMAGE)).to_contain_text("not in this image")

    tab["export"].click()
    tab.page.get_by_role("button", name="csv").click()
    expect(tab["export-status"]).to_have_text(f"Wrote {workspace / 'out/masks.csv'}")
    with tab.page.expect_download() as download:
        tab["download"].click()
    csv_text = download.value.path().read_text("utf-8-sig")
    rows = {row["name"]: row for row in csv.DictReader(csv_text.splitlines())}
    assert rows[FIRST_IMAGE]["status"] == "corrected"
    assert rows[SECOND_IMAGE]["status"] == "accepted"
    assert rows[SECOND_IMAGE]["pixels"] == "0"
    tab.keyboard.press("Escape")
    tab.open_image(FIRST_IMAGE)
    assert tab.get_contour() == corrected_contour
    assert tab["scribbles-background"].get_attribute("d")

    connections = psutil.Process(process.pid).net_connections()
    assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} == {
        "127.0.0.1"
    }
    process.send_signal(signal.SIGINT)
    _, stderr = process.communicate()
    assert "Traceback" not in stderr
    assert process.returncode == 0


def test_zoom_explain_and_accept_with_markup_in_image_name_render_it_as_text(
    workspace_with_run, start_server
):
    workspace = workspace_with_run
    shutil.move(workspace / "photos/img_03.png", workspace / f"photos/{MARKUP_NAME}.png")
    workspace.run_classic_preset()
    _, tab = start_server()
    names = tab.page.locator(".card bdi").all_text_contents()
    assert MARKUP_NAME in names
    tab.page.select_option("#order", "confidence")
    confidences = list(map(float, tab.page.locator(".caption .muted").all_text_contents()))
    assert len(confidences) == len(names)
    assert confidences == sorted(confidences)
    tab.page.select_option("#order", "index")
    tab.open_image(names[0])

    unzoomed_left, _ = tab.to_screen_point(0, 0)
    tab.keyboard.press("+")
    zoomed_left, _ = tab.to_screen_point(0, 0)
    assert zoomed_left < unzoomed_left
    tab.draw_stroke(CENTER_STROKE | {"points": [[48, 36]]})
    assert Image.open(workspace / f"out/scribbles/{names[0]}.png").getpixel((48, 36)) == 2

    tab.keyboard.press("e")
    expect(tab.page.locator(".trace")).to_have_count(3)
    assert sorted(tab.page.locator(".trace bdi").all_text_contents()) == sorted(names[1:])
    center_heatmap = tab["heatmap"].get_attribute("href")
    tab.mouse.move(*tab.to_screen_point(20, 20))
    expect(tab["heatmap"]).not_to_have_attribute("href", center_heatmap)

    tab.keyboard.press("a")
    tab.expect_open_image(names[1])
    accepted_mask = workspace.read_mask(f"out/accepted/{names[0]}.png")
    np.testing.assert_array_equal(accepted_mask, workspace.read_mask(f"out/masks/{names[0]}.png"))
    assert tab.page.title() == "out · Cosegment"


def test_every_action_after_server_shutdown_shows_error(workspace_with_run, start_server):
    server, tab = start_server()
    tab.open_image(FIRST_IMAGE)
    tab.draw_stroke(CORNER_STROKE)
    server.http_server.shutdown()
    server.http_server.server_close()
    expect(tab["connection-error"]).to_contain_text("not responding")

    actions = [tab[button_id].click for button_id in ("accept", "absent", "undo", "clear", "next", "apply")]
    actions.append(lambda: tab.draw_stroke(CENTER_STROKE))
    for action in actions:
        action()
        tab.expect_error("not responding")
        tab["message"].click()
        tab.expect_open_image(FIRST_IMAGE)
    tab.send_key_and_wait("Escape")
    tab.locate_card(SECOND_IMAGE).click()
    tab.expect_error("not responding")


def test_error_message_after_later_successful_action_is_hidden(workspace, start_server):
    workspace.run_classic_preset()
    server, tab = start_server()
    (workspace / "photos/img_01.png").rename(workspace / "moved.png")
    tab.locate_card(SECOND_IMAGE).click()
    tab.expect_error("img_01.png")
    tab.open_image(FIRST_IMAGE)
    expect(tab["message"]).to_be_hidden()

    tab.keyboard.press("ArrowRight")
    tab.expect_error("img_01.png")
    with OutputDirectory(workspace / "out").lock():
        tab.keyboard.press("a")
        tab.expect_error("Another command")
    tab.draw_stroke(CORNER_STROKE)
    expect(tab["message"]).to_be_hidden()
    assert server.find_images_with("status") == {FIRST_IMAGE}


def test_double_click_on_card_and_click_outside_image_change_nothing(workspace_with_run, start_server):
    server, tab = start_server()
    server.post_action("accept", SECOND_IMAGE)
    expected_view = server.get_image_view(SECOND_IMAGE)
    box = tab.locate_card(SECOND_IMAGE).bounding_box()
    tab.freeze_clock()
    for _ in range(2):  # The second click hits the editor's canvas.
        tab.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        tab.expect_open_image(SECOND_IMAGE)

    x, y = tab.to_screen_point(0, 36)
    tab.mouse.click(x - 7, y)
    tab.expect_message("changed nothing")
    assert server.get_image_view(SECOND_IMAGE) == expected_view


@pytest.mark.parametrize("input_device", ["touchscreen", "keyboard"])
def test_accept_pressed_twice_accepts_one_image(workspace_with_run, start_server, input_device):
    server, tab = start_server()
    tab.open_image(FIRST_IMAGE)
    tab.freeze_clock()
    box = tab["accept"].bounding_box()
    for _ in range(2):
        if input_device == "touchscreen":
            tab.page.touchscreen.tap(box["x"] + 9, box["y"] + 9)
        else:
            tab.keyboard.press("a")
        tab.expect_open_image(SECOND_IMAGE)
    assert server.find_images_with("status") == {FIRST_IMAGE}


def test_input_started_during_navigation_does_not_edit_next_image(workspace_with_run, start_server):
    server, tab = start_server()
    tab.open_image(FIRST_IMAGE)
    with tab.suspend_image_request():
        tab.keyboard.press("ArrowRight")
        tab.keyboard.press("a")
        tab.mouse.move(*tab.to_screen_point(4, 4))
        tab.mouse.down()
        tab.expect_message("still loading")
    tab.expect_open_image(SECOND_IMAGE)
    tab.mouse.up()
    tab.wait_until_idle()
    assert not server.find_images_with("status")

    tab.mouse.down()
    tab.keyboard.press("ArrowRight")
    tab.expect_open_image(THIRD_IMAGE)
    tab.mouse.up()
    tab.wait_until_idle()
    assert server.find_images_with("status") == {SECOND_IMAGE}


def test_two_tabs_synchronize_and_confirm_before_discarding_edits(workspace_with_distractor, start_server):
    server, first_tab = start_server()
    second_tab = server.open_tab()
    dialog_messages = []

    def dismiss_dialog(dialog):
        dialog_messages.append(dialog.message)
        dialog.dismiss()

    first_tab.page.on("dialog", dismiss_dialog)
    first_tab.open_image(FIRST_IMAGE)
    first_tab.draw_stroke(CORNER_STROKE)
    expect(second_tab.locate_card(FIRST_IMAGE)).to_contain_text("corrected")
    second_tab.open_image(FIRST_IMAGE)

    # Block the first tab's polling, so that its version becomes stale.
    first_tab.page.route(IMAGE_LIST_URL_PATTERN, lambda route: route.abort())
    second_tab.draw_stroke(DISTRACTOR_STROKE)
    expected_view = server.get_image_view(FIRST_IMAGE)
    undo_and_clear_keys = ("z", "c")
    for key in undo_and_clear_keys:
        first_tab.keyboard.press(key)
        first_tab.expect_error("has just changed")
        first_tab["message"].click()

    first_tab.page.unroute(IMAGE_LIST_URL_PATTERN)
    expect(first_tab["contour"]).to_have_attribute("d", second_tab.get_contour())
    for key in undo_and_clear_keys:
        first_tab.send_key_and_wait(key)
    assert len(dialog_messages) == 2
    assert "another tab" in dialog_messages[0]
    assert server.get_image_view(FIRST_IMAGE) == expected_view

    second_tab.propagate_corrections()
    expect(first_tab["undo-apply"]).to_be_visible()
    second_tab.send_key_and_wait("z")
    mask = server.read_mask(FIRST_IMAGE)
    assert mask[4, 8]
    assert mask[16, 78]


def test_propagation_with_selected_group_changes_only_that_group(workspace_with_distractor, start_server):
    workspace = workspace_with_distractor
    groups = ("a", "b")
    for group in groups:
        shutil.copytree(workspace / "photos", workspace / "classes" / group)
    workspace.run_cli_expect_success("run", "classes", "-o", "out", "--groups", "--preset", "classic")
    server, tab = start_server()
    for group in groups:
        server.draw_stroke(f"{group}/{FIRST_IMAGE}", DISTRACTOR_STROKE)
    previous_masks = server.read_masks()

    for group in groups:
        tab.page.select_option("#group", group)
        tab.propagate_corrections()
        assert {name.partition("/")[0] for name in server.find_changed_masks(previous_masks)} == {group}
        tab.expect_listed_images(*sorted(server.find_images_with("changed_fraction")))
        tab["undo-apply"].click()
        tab.expect_message(f"Undone in {group}")


def test_undo_and_redo_across_propagations_restore_displayed_masks(workspace_with_distractor, start_server):
    server, tab = start_server()
    tab.open_image(FIRST_IMAGE)
    contours = [tab.get_contour()]
    for stroke in (DISTRACTOR_STROKE, CORNER_STROKE):
        tab.draw_stroke(stroke)
        contours.append(tab.get_contour())
        tab.propagate_corrections()
        assert tab.get_contour() == contours[-1]
    assert len(set(contours)) == 3

    for key, history_index in [("z", 1), ("Control+z", 0), ("Control+Shift+Z", 1), ("Control+y", 2)]:
        tab.send_key_and_wait(key)
        assert tab.get_contour() == contours[history_index]
    assert not server.find_images_with("pending")


def test_undo_after_rejected_second_propagation_restores_edited_mask(workspace_with_distractor, start_server):
    server, tab = start_server()
    server.draw_stroke(FIRST_IMAGE, DISTRACTOR_STROKE)
    mask_path = workspace_with_distractor.save_image("out/masks/img_01.png", np.tri(72, 96, dtype=bool))
    edited_png = mask_path.read_bytes()
    tab.propagate_corrections()
    changed_names = sorted(server.find_images_with("changed_fraction"))
    assert SECOND_IMAGE in changed_names

    tab.propagate_corrections()
    tab.expect_message("no new corrections")
    tab.expect_listed_images(*changed_names)

    tab["undo-apply"].click()
    tab.expect_message("Undone")
    assert mask_path.read_bytes() == edited_png
    expect(tab["undo-apply"]).to_be_hidden()


def test_explain_tool_after_new_run_shows_added_image(workspace_with_run, start_server):
    _, tab = start_server()
    tab.open_image(FIRST_IMAGE)
    workspace_with_run.save_image("photos/new.png", workspace_with_run.make_scene(4)[0])
    workspace_with_run.run_classic_preset()

    tab.keyboard.press("e")
    expect(tab.page.locator(".trace", has_text="new")).to_be_visible()
    expect(tab["message"]).to_be_hidden()
    tab.keyboard.press("Escape")
    expect(tab.locate_card("new")).to_be_visible()


def test_shortcut_keys_in_focused_control_trigger_no_action(workspace_with_run, start_server):
    server, tab = start_server()
    server.draw_stroke(FIRST_IMAGE, CORNER_STROKE)
    tab["order"].focus()
    for key in ("ArrowUp", "Enter", "Enter"):
        tab.send_key_and_wait(key)
    tab["export"].press("ArrowDown")
    tab["export"].press("Enter")
    for key in ("ArrowDown", "Escape"):
        tab.send_key_and_wait(key)
    tab["search"].press_sequentially("u\n")
    tab["search"].clear()
    expect(tab["order"]).to_have_value("confidence")

    tab.page.select_option("#order", "index")
    tab.open_image(SECOND_IMAGE)
    tab["brush"].focus()
    for key in ("ArrowRight", "ArrowRight", "ArrowLeft"):
        tab.send_key_and_wait(key)
    expect(tab["brush"]).to_have_value("13")
    tab.expect_open_image(SECOND_IMAGE)
    assert server.find_images_with("pending") == {FIRST_IMAGE}
    assert not (workspace_with_run / "out/cutouts").exists()


def test_exact_brush_changes_only_covered_pixels(workspace_with_run, start_server):
    server, tab = start_server()
    expected_mask = server.read_mask(FIRST_IMAGE)
    expected_mask[60, 4:91] = True
    tab.open_image(FIRST_IMAGE)

    tab.keyboard.press("x")
    tab["brush"].fill("4")
    tab.draw_stroke({"points": [[4, 60], [90, 60]], "brush": "object"})

    np.testing.assert_array_equal(server.read_mask(FIRST_IMAGE), expected_mask)


def test_filters_and_search_select_images_across_reload_and_history(workspace_with_run, start_server):
    (workspace_with_run / "photos/broken.png").write_bytes(b"not an image")
    workspace_with_run.run_classic_preset()
    server, tab = start_server()
    server.draw_stroke(FIRST_IMAGE, CORNER_STROKE)
    server.post_action("absent", THIRD_IMAGE)
    image_by_filter = {
        "Not found 1": THIRD_IMAGE,
        "Skipped 1": "broken",
        "Corrected 1": FIRST_IMAGE,
        "Accepted 1": THIRD_IMAGE,
    }
    expect(tab["filters"].locator("button")).to_have_text(["All 4", "Open 3", "Changed 0", *image_by_filter])
    for filter_label, name in image_by_filter.items():
        tab.page.get_by_role("button", name=filter_label).click()
        tab.expect_listed_images(name)

    tab.page.get_by_role("button", name="Open 3").click()
    tab.open_image(FIRST_IMAGE)
    tab.keyboard.press("ArrowRight")
    tab.expect_open_image(SECOND_IMAGE)
    tab.page.reload()
    tab.expect_open_image(SECOND_IMAGE)
    expect(tab["image-status"]).to_have_text("2 of 3")
    tab.page.go_back()
    tab.expect_listed_images(FIRST_IMAGE, SECOND_IMAGE, "img_03")
    tab.page.go_forward()
    tab.expect_open_image(SECOND_IMAGE)

    tab.send_key_and_wait("Escape")
    tab.keyboard.press("/")
    tab.keyboard.type("G_03")
    tab.expect_listed_images("img_03")


def test_layout_on_phone_shows_all_controls_status_and_name_suffix(workspace_with_run, start_server):
    long_name = "an_image_with_a_very_long_name_" * 3 + "0042"
    shutil.move(workspace_with_run / "photos/img_00.png", workspace_with_run / f"photos/{long_name}.png")
    workspace_with_run.run_classic_preset()
    _, tab = start_server()
    tab.page.set_viewport_size(PHONE_VIEWPORT)
    offscreen_count_script = """[...document.querySelectorAll('button:not(.card), select, input')]
        .map((control) => control.getBoundingClientRect())
        .filter((box) => box.right > innerWidth || box.bottom > innerHeight).length"""
    right_overflow_script = """(element) =>
        element.getBoundingClientRect().right - element.parentElement.getBoundingClientRect().right"""
    assert tab.page.evaluate(offscreen_count_script) == 0
    assert tab.locate_card(long_name).locator("bdi").evaluate(right_overflow_script) < 1

    tab.open_image(long_name)
    tab.draw_stroke(CORNER_STROKE)
    assert tab.page.evaluate(offscreen_count_script) == 0
    assert tab["image-name"].evaluate(right_overflow_script) < 1
    expect(tab["image-status"]).to_contain_text("corrected")
    expect(tab["image-status"]).to_be_in_viewport(ratio=1)


def test_instance_tools_edit_instances_reject_invalid_input_and_undo_exactly(
    workspace_with_distractor, start_server
):
    workspace = workspace_with_distractor
    _, tab = start_server()
    tab.open_image(FIRST_IMAGE)
    history = [read_output_files(workspace)]

    def assert_tool_succeeds(tool_name, points, *, instance_count, is_disc_split, has_square):
        tab.use_tool(tool_name, points)
        history.append(read_output_files(workspace))
        assert history[-1] != history[-2]
        left_id, right_id, square_id = read_instance_ids(workspace)
        assert len({left_id, right_id, square_id} - {0}) == instance_count
        assert (left_id != right_id) == is_disc_split
        assert (square_id > 0) == has_square

    def assert_tool_fails(tool_name, points, message):
        tab.use_tool(tool_name, points)
        tab.expect_error(message)
        assert read_output_files(workspace) == history[-1]

    assert_tool_fails("delete", BACKGROUND_CLICK, "no object under the pointer")
    assert_tool_succeeds("delete", SQUARE_CLICK, instance_count=1, is_disc_split=False, has_square=False)

    assert_tool_fails("add", [[8, 64], [60, 65]], "must cover at least")
    assert_tool_succeeds("add", BOX_AROUND_SQUARE, instance_count=2, is_disc_split=False, has_square=True)
    assert_tool_succeeds("delete", SQUARE_CLICK, instance_count=1, is_disc_split=False, has_square=False)
    assert_tool_fails("add", DISC_CLICK, "already an object here")
    assert_tool_succeeds("add", SQUARE_CLICK, instance_count=2, is_disc_split=False, has_square=True)
    square_area = workspace.read_mask(f"out/masks/{FIRST_IMAGE}.png")[:, 60:].sum()
    assert square_area == pytest.approx(16 * 18, rel=0.15)

    assert_tool_fails("split", LINE_INSIDE_DISC, "completely across")
    assert_tool_succeeds("split", LINE_THROUGH_DISC, instance_count=3, is_disc_split=True, has_square=True)
    assert tab["instance-boundaries"].get_attribute("d")
    expect(tab["image-status"]).to_contain_text("3 objects")

    assert_tool_fails("join", DISC_CLICK, "from one to the other")
    assert_tool_succeeds("join", LINE_INSIDE_DISC, instance_count=2, is_disc_split=False, has_square=True)
    assert not tab["instance-boundaries"].get_attribute("d")

    for expected_files in reversed(history[:-1]):
        tab.send_key_and_wait("z")
        assert read_output_files(workspace) == expected_files
    for expected_files in history[1:]:
        tab.send_key_and_wait("y")
        assert read_output_files(workspace) == expected_files


def test_relabel_tool_assigns_selected_class_and_undo_restores_it(workspace_with_distractor, start_server):
    workspace = workspace_with_distractor
    workspace.run_classic_preset("--objects", 2)
    _, tab = start_server()
    tab.open_image(FIRST_IMAGE)
    original_files = read_output_files(workspace)
    disc_class_id, square_class_id = read_class_ids(workspace)
    other_class_id = 3 - disc_class_id

    tab["class"].select_option(str(disc_class_id))
    tab.use_tool("relabel", DISC_CLICK)
    tab.expect_error("already has this class")

    tab["class"].select_option(str(other_class_id))
    tab.use_tool("relabel", DISC_CLICK)
    assert read_class_ids(workspace) == [other_class_id, square_class_id]
    expected_color = tuple(VOC_PALETTE[other_class_id].tolist())
    expect(tab["class-layers"].locator("path")).to_have_css("fill", f"rgb{expected_color}")

    tab.send_key_and_wait("z")
    assert read_output_files(workspace) == original_files


@pytest.mark.parametrize("options", [(), ("--objects", 2)])
def test_edited_instances_after_stroke_accept_propagation_and_rerun_are_unchanged(
    workspace_with_distractor, dask_client, options
):
    workspace = workspace_with_distractor
    workspace.run_classic_preset(*options)
    client = ReviewClient(workspace / "out", dask_client)
    stroke = {"width": 5, "brush": "object", "class": 1}
    client.post_action("split", FIRST_IMAGE, stroke | {"points": LINE_THROUGH_DISC})
    client.post_action("join", FIRST_IMAGE, stroke | {"points": [LINE_INSIDE_DISC[1], *SQUARE_CLICK]})
    expected_ids = read_instance_ids(workspace)
    left_id, right_id, square_id = expected_ids
    assert left_id != right_id
    assert right_id == square_id

    for action in (
        lambda: client.draw_stroke(FIRST_IMAGE, CORNER_STROKE | {"class": 1, "exact": True}),
        client.propagate_corrections,
        lambda: workspace.run_classic_preset(*options),
        lambda: client.post_action("accept", FIRST_IMAGE),
        lambda: workspace.run_classic_preset(*options),
    ):
        action()
        assert read_instance_ids(workspace) == expected_ids
    assert not client.find_images_with("pending")


def test_class_dialog_renames_classes_in_all_outputs_and_blank_restores_default(
    workspace_with_distractor, start_server
):
    workspace = workspace_with_distractor
    workspace.run_classic_preset("--objects", 2)
    server, tab = start_server()
    original_files = read_output_files(workspace)
    name_inputs = tab["class-dialog"].locator("input")

    def submit_names(*names):
        for name_input, name in zip(name_inputs.all(), names, strict=True):
            name_input.fill(name)
        tab.send_key_and_wait("Enter")

    tab["name-classes"].click()
    expect(tab["class-dialog"].locator("img").first).to_be_visible()
    submit_names("Disc", "disc ")
    expect(tab["class-error"]).to_contain_text("cannot both be")
    assert read_output_files(workspace) == original_files

    submit_names(MARKUP_NAME, "plum")
    expect(tab["class-dialog"]).to_be_hidden()
    tab.open_image(FIRST_IMAGE)
    expect(tab["class"].locator("option")).to_have_text([MARKUP_NAME, "plum"])
    class_png = (workspace / f"out/classes/{FIRST_IMAGE}.png").read_bytes()
    assert read_embedded_class_names(class_png) == {1: MARKUP_NAME, 2: "plum"}
    server.send_request("POST", "/export/coco")
    categories = json.loads((workspace / "out/coco.json").read_text())["categories"]
    assert [category["name"] for category in categories] == [MARKUP_NAME, "plum"]
    inference_result = cosegment.apply(workspace / "out", workspace / "photos")
    assert set(inference_result.classes.values()) == {MARKUP_NAME, "plum"}

    tab.send_key_and_wait("Escape")
    tab["name-classes"].click()
    expect(name_inputs.last).to_have_value("plum")
    submit_names("", "")
    assert read_output_files(workspace) == original_files
    assert not (workspace / "out/coco.json").exists()


def test_class_names_and_corrections_after_undo_propagation_and_rerun_are_kept(
    workspace_with_distractor, dask_client
):
    workspace = workspace_with_distractor
    workspace.run_classic_preset("--objects", 2)
    client = ReviewClient(workspace / "out", dask_client)
    disc_class_id, square_class_id = read_class_ids(workspace)
    assert disc_class_id != square_class_id

    client.send_request("POST", "/classes", {disc_class_id: "disc", square_class_id: "square"})
    stroke = {"points": SQUARE_CLICK, "width": 5, "brush": "object", "class": disc_class_id}
    client.post_action("relabel", FIRST_IMAGE, stroke)
    client.propagate_corrections()
    client.send_request("POST", "/classes", {disc_class_id: "orange", square_class_id: "square"})
    client.undo_propagation()
    assert read_class_names(workspace) == ["orange", "orange"]

    workspace.run_classic_preset("--objects", 2)
    assert read_class_names(workspace) == ["orange", "orange"]


def test_grid_with_thousands_of_images_renders_few_cards(workspace_with_run, start_server):
    server, tab = start_server()
    image_set = server.send_request("GET", "/images")
    cards = [image_set["cards"][0] | {"id": str(index), "name": f"image {index}"} for index in range(5000)]
    tab.page.route(IMAGE_LIST_URL_PATTERN, lambda route: route.fulfill(json=image_set | {"cards": cards}))

    tab.page.reload()
    expect(tab.locate_card("image 0")).to_be_in_viewport()
    tab.page.evaluate("scroller.scrollTop = scroller.scrollHeight")
    expect(tab.locate_card("image 4999")).to_be_in_viewport()
    assert tab.page.locator(".card").count() < 30
