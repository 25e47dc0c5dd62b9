"""Option names in messages follow the interface: Python parameters or command-line flags."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from cosegment.core.errors import (
    CosegmentError,
    InvalidOptionError,
    format_name_list,
    format_option,
    use_command_line_flags,
)

FLAGS = {"settings": "--set"}


@pytest.mark.parametrize(
    ("arguments", "expected_python", "expected_cli"),
    [
        (("empty_masks",), "empty_masks", "--empty-masks"),
        (("empty_masks", "absent"), "empty_masks='absent'", "--empty-masks absent"),
        (("crop", True), "crop=True", "--crop"),
        (("objects", 1), "objects=1", "--objects 1"),
        (("margin", 0), "margin=0", "--margin 0"),
        (("settings",), "settings", "--set"),
        (("settings", {"a": 1, "b": "x"}), "settings={'a': 1, 'b': 'x'}", "--set a=1 --set b=x"),
    ],
)
def test_format_option_matches_current_interface(arguments, expected_python, expected_cli):
    assert format_option(*arguments) == expected_python
    with use_command_line_flags(FLAGS):
        assert format_option(*arguments) == expected_cli


def test_format_option_in_worker_thread_returns_flag():
    with use_command_line_flags({}), ThreadPoolExecutor(1) as executor:
        assert executor.submit(format_option, "file_type").result() == "--file-type"


def test_use_command_line_flags_restores_previous_flags_after_exception():
    with use_command_line_flags(FLAGS):
        with pytest.raises(KeyError), use_command_line_flags({}):
            raise KeyError
        assert format_option("settings") == "--set"
    assert format_option("settings") == "settings"


def test_invalid_option_error_reports_parameter_constraint_and_value():
    error = InvalidOptionError("file_type", "must be 'png'", "gif")
    assert isinstance(error, CosegmentError)
    assert error.parameter == "file_type"
    assert str(error) == "file_type must be 'png'; got 'gif'."


def test_invalid_option_error_keeps_flag_after_context_exit_and_pickling():
    with use_command_line_flags({}):
        error = InvalidOptionError("min_confidence", "must be at most 1", 80)
    unpickled = pickle.loads(pickle.dumps(error))
    assert type(unpickled) is InvalidOptionError
    assert unpickled.parameter == "min_confidence"
    assert str(unpickled) == str(error) == "--min-confidence must be at most 1; got 80."


def test_format_name_list_truncates_only_above_max_count():
    assert format_name_list(["a", "b"], 2) == "a, b"
    assert format_name_list(["a", "b", "c"], 2) == "a, b and 1 more"
