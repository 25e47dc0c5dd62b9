"""Atomic writes, file ownership and backups in `OutputDirectory`."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cosegment.core.errors import CosegmentError
from cosegment.storage.filesystem import write_log
from cosegment.storage.output.directory import OutputDirectory, encode_mask, get_relative_mask_path

CRASH_EXIT_CODE = 9

# Replaces the file "a" in the directory argv[1], but exits after argv[2] file operations.
CRASHING_WRITER_SCRIPT = f"""
import itertools, os, sys
from cosegment.storage.output.directory import OutputDirectory

operation_counter = itertools.count()

def exit_at_limit(event, arguments):
    if event in ("open", "os.rename", "os.remove") and sys.argv[1] in str(arguments):
        if next(operation_counter) >= int(sys.argv[2]):
            os._exit({CRASH_EXIT_CODE})

output_directory = OutputDirectory(sys.argv[1])
sys.addaudithook(exit_at_limit)
output_directory.write_file("a", b"new")
"""


def read_files(directory):
    """Return the content of each file by relative path, excluding the state directory."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and write_log.STATE_DIRECTORY not in path.parts
    }


def test_encode_mask_round_trips_as_binary_8_bit_png(tmp_path, mask):
    OutputDirectory(tmp_path).write_file(get_relative_mask_path("x/a.jpg"), encode_mask(mask))
    image = Image.open(tmp_path / "masks/x/a.jpg.png")
    assert image.mode == "L"
    assert (np.asarray(image) == mask * 255).all()
    assert (OutputDirectory(tmp_path).read_mask("x/a.jpg") == mask).all()


def test_write_file_replaces_generated_file_only_if_content_differs(tmp_path):
    for data in (b"first", b"second"):
        OutputDirectory(tmp_path).write_file("a", data)
    inode = (tmp_path / "a").stat().st_ino
    OutputDirectory(tmp_path).write_file("a", b"second")
    assert read_files(tmp_path) == {"a": b"second"}
    assert (tmp_path / "a").stat().st_ino == inode


def test_user_file_is_never_replaced_or_removed(tmp_path, mask):
    (tmp_path / "masks").mkdir()
    (tmp_path / "masks/a.png").write_bytes(b"user data")
    output_directory = OutputDirectory(tmp_path)
    expected_message = r"a\.png was not written by Cosegment"
    with pytest.raises(CosegmentError, match=expected_message):
        output_directory.check_writable(["masks/a.png"])
    with pytest.raises(CosegmentError, match=expected_message):
        output_directory.write_file(get_relative_mask_path("a"), encode_mask(mask))
    output_directory.prune_masks([])
    output_directory.remove_file("masks/a.png")
    assert read_files(tmp_path) == {"masks/a.png": b"user data"}


def test_modified_file_is_backed_up_before_replacement_or_removal(tmp_path, caplog):
    output_directory = OutputDirectory(tmp_path)
    for edited_data in (b"first edit", b"second edit"):
        output_directory.write_file("masks/a.png", b"generated")
        (tmp_path / "masks/a.png").write_bytes(edited_data)
    output_directory.prune_masks([])
    expected = {"edited/masks/a.png": b"first edit", "edited/masks/a-2.png": b"second edit"}
    assert read_files(tmp_path) == expected
    assert "edited/masks/a.png" in caplog.text


def test_prune_masks_removes_stale_files_and_empty_directories(tmp_path, mask):
    for name in ("a", "b", "x/y/c"):
        OutputDirectory(tmp_path).write_file(get_relative_mask_path(name), encode_mask(mask))
        OutputDirectory(tmp_path).write_file(f"soft/{name}.png", b"")
    OutputDirectory(tmp_path).prune_masks(["a"])
    assert read_files(tmp_path).keys() == {"masks/a.png", "soft/a.png"}
    assert [path.name for path in (tmp_path / "masks").iterdir()] == ["a.png"]


def test_write_log_identifies_generated_files_after_copy_and_across_writers(tmp_path):
    OutputDirectory(tmp_path / "old").write_file("a", b"1")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    writers = [OutputDirectory(tmp_path / "new") for _ in range(2)]
    for version in range(2, 6):
        writers[version % 2].write_file("a", b"%d" % version)
    assert read_files(tmp_path / "new") == {"a": b"5"}


@pytest.mark.parametrize("name", ["../../a", "/a", "x/../../../a", "link/a", "a\0"])
def test_write_file_outside_output_directory_raises(tmp_path, mask, name):
    (tmp_path / "out/masks").mkdir(parents=True)
    (tmp_path / "out/masks/link").symlink_to(tmp_path)
    with pytest.raises(CosegmentError, match="outside the output directory"):
        OutputDirectory(tmp_path / "out").write_file(get_relative_mask_path(name), encode_mask(mask))


def test_write_file_killed_at_any_step_leaves_complete_replaceable_file(tmp_path):
    for operation_count in itertools.count():
        directory = tmp_path / str(operation_count)
        OutputDirectory(directory).write_file("a", b"old")
        command = [sys.executable, "-c", CRASHING_WRITER_SCRIPT, directory, str(operation_count)]
        exit_code = subprocess.run(command).returncode
        assert read_files(directory) in ({"a": b"old"}, {"a": b"new"})
        OutputDirectory(directory).write_file("a", b"newer")
        assert read_files(directory) == {"a": b"newer"}
        if exit_code != CRASH_EXIT_CODE:
            break
    assert exit_code == 0
    assert operation_count > 3


def test_write_log_with_truncated_line_remains_usable(tmp_path):
    OutputDirectory(tmp_path).write_file("a", b"1")
    with (tmp_path / write_log.WRITE_LOG_FILE).open("ab") as stream:
        stream.write(write_log.encode_entry("b", "digest")[:-4])
    for data in (b"2", b"3"):
        OutputDirectory(tmp_path).write_file("a", data)
    assert read_files(tmp_path) == {"a": b"3"}


@pytest.mark.parametrize("error_code", [errno.ENOSPC, errno.EROFS])
def test_failed_write_reports_cause_and_keeps_old_file(tmp_path, monkeypatch, error_code):
    def write_partial_file(path, data):
        path.write_text("partial")
        raise OSError(error_code, os.strerror(error_code))

    output_directory = OutputDirectory(tmp_path)
    output_directory.write_file("a", b"old")
    monkeypatch.setattr(Path, "write_bytes", write_partial_file)
    expected_message = f"cannot be written: {os.strerror(error_code)}"
    with pytest.raises(CosegmentError, match=expected_message):
        output_directory.write_file("a", b"new")
    with pytest.raises(CosegmentError, match=expected_message):
        output_directory.check_writable([])
    assert read_files(tmp_path) == {"a": b"old"}
    assert not list(tmp_path.rglob("*.part"))


def test_concurrent_writes_to_different_files_are_all_logged(tmp_path):
    output_directory = OutputDirectory(tmp_path)
    paths = [f"{index % 3}/{index}" for index in range(200)]

    def write_two_versions(path):
        for data in (b"first", path.encode()):
            output_directory.write_file(path, data)
        return output_directory.is_unmodified(path)

    with ThreadPoolExecutor(8) as executor:
        assert all(executor.map(write_two_versions, paths))
    assert read_files(tmp_path) == {path: path.encode() for path in paths}
    assert all(map(OutputDirectory(tmp_path).is_unmodified, paths))
