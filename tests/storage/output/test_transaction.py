"""Atomic replacement of several files of an output directory."""

import itertools

import pytest
from write_failures import fail_writes, read_visible_files

from cosegment.core.errors import CosegmentError
from cosegment.storage.output.directory import OutputDirectory
from cosegment.storage.output.transaction import OutputTransaction

GENERATED_FILES = {"run.json": b"old", "a/same": b"same", "a/changed": b"old", "b/removed": b"old"}
USER_FILES = {"a/notes": b"notes"}
OLD_FILES = GENERATED_FILES | USER_FILES | {"a/edited": b"edit"}
WRITTEN_FILES = {"a/same": b"same", "a/changed": b"new", "a/edited": b"new", "c/added": b"new"}
NEW_FILES = WRITTEN_FILES | USER_FILES | {"run.json": b"new", "edited/a/edited": b"edit"}


def create_old_files(path):
    for relative_path, content in (GENERATED_FILES | {"a/edited": b"old"}).items():
        OutputDirectory(path).write_file(relative_path, content)
    (path / "a/edited").write_bytes(b"edit")
    (path / "a/notes").write_bytes(b"notes")


def stage_new_files(output_directory):
    transaction = OutputTransaction(output_directory)
    transaction.remove_file("run.json")
    transaction.remove_file("b/removed")
    transaction.remove_file("a/notes")
    for relative_path, content in (WRITTEN_FILES | {"run.json": b"new"}).items():
        transaction.write_file(relative_path, content)
    return transaction


def replace_files(path):
    output_directory = OutputDirectory(path)
    with output_directory.lock():
        stage_new_files(output_directory).commit()


@pytest.mark.parametrize("is_kill", [True, False])
def test_commit_with_failure_at_any_write_leaves_old_or_new_files(tmp_path, is_kill):
    outcomes = []
    for write_limit in itertools.count():
        path = tmp_path / str(write_limit)
        create_old_files(path)
        with fail_writes(path, write_limit, is_kill) as failure:
            replace_files(path)
        files = read_visible_files(path)
        if "run.json" in files:
            files.pop("UNFINISHED.txt", None)
            assert files in (OLD_FILES, NEW_FILES)
        else:
            assert "UNFINISHED.txt" in files

        with fail_writes(path, write_limit % 7, is_kill):  # The recovery fails too.
            OutputDirectory(path).complete_commit()
        with OutputDirectory(path).lock():
            outcomes.append([OLD_FILES, NEW_FILES].index(read_visible_files(path)))
        assert [entry.name for entry in (path / ".cosegment").iterdir()] == ["written"]
        assert all(map(OutputDirectory(path).is_unmodified, ["run.json", "a/same", "a/changed"]))
        if not failure.has_occurred:
            break
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {0, 1}


def test_recovery_backs_up_file_that_user_created_after_kill(tmp_path):
    for write_limit in itertools.count():
        path = tmp_path / str(write_limit)
        create_old_files(path)
        with fail_writes(path, write_limit):
            replace_files(path)
        if (path / "UNFINISHED.txt").exists():
            break
    (path / "c").mkdir()
    (path / "c/added").write_bytes(b"user data")
    OutputDirectory(path).complete_commit()
    assert read_visible_files(path) == NEW_FILES | {"edited/c/added": b"user data"}


def test_transaction_reads_pending_changes_and_stages_only_changed_files(tmp_path):
    create_old_files(tmp_path)
    transaction = stage_new_files(OutputDirectory(tmp_path))
    assert read_visible_files(tmp_path) == OLD_FILES
    assert transaction.list_generated_files("a", "b", "c") == sorted(WRITTEN_FILES)
    assert {path: transaction.get_path(path).read_bytes() for path in WRITTEN_FILES} == WRITTEN_FILES
    assert transaction.get_path("a/same") == tmp_path / "a/same"
    assert not transaction.get_path("b/removed").exists()


@pytest.mark.parametrize("user_path", ["c", "c/added"])
def test_commit_with_user_file_at_destination_raises_and_changes_nothing(tmp_path, user_path):
    create_old_files(tmp_path)
    (tmp_path / user_path).parent.mkdir(exist_ok=True)
    (tmp_path / user_path).write_bytes(b"user data")
    with pytest.raises(CosegmentError, match=user_path):
        replace_files(tmp_path)
    OutputDirectory(tmp_path).complete_commit()
    assert read_visible_files(tmp_path) == OLD_FILES | {user_path: b"user data"}
