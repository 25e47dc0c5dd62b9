"""Signatures, docstrings and option errors of the public API."""

import inspect
import subprocess
import sys
from dataclasses import MISSING, fields

import pytest

import cosegment
from cosegment.core.docstrings import parse_parameter_docs
from cosegment.inputs.options import ClusterOptions
from cosegment.storage.exports.options import ExportOptions

PUBLIC_FUNCTIONS = [getattr(cosegment, name) for name in cosegment.__all__ if name.islower()]
RUN_METHODS = [
    method
    for name, method in inspect.getmembers(cosegment.Run, inspect.isfunction)
    if not name.startswith("_")
]
FIT_OPTIONS = {
    "masks",
    "boxes",
    "scribbles",
    "scribble_colors",
    "objects",
    "merge_classes",
    "empty_masks",
    "preset",
}


@pytest.mark.parametrize(
    ("name", "options_class", "omitted_names"),
    [
        ("segment", cosegment.Options, set()),
        ("segment_video", cosegment.Options, set()),
        ("submit", cosegment.Options, set()),
        ("demo", cosegment.Options, set()),
        ("apply", cosegment.Options, FIT_OPTIONS | {"model"}),
        ("rerun", ClusterOptions, set()),
        ("export", ExportOptions, set()),
    ],
)
def test_keyword_parameters_match_option_fields_and_defaults(name, options_class, omitted_names):
    parameters = inspect.signature(getattr(cosegment, name)).parameters.values()
    actual = {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    expected = {
        field.name: None if field.default is MISSING else field.default
        for field in fields(options_class)
        if field.name not in omitted_names
    }
    assert actual == expected


@pytest.mark.parametrize(
    "function", PUBLIC_FUNCTIONS + RUN_METHODS, ids=lambda function: function.__qualname__
)
def test_public_function_types_and_documents_every_parameter(function):
    parameters = [
        parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"
    ]
    docstring = inspect.getdoc(function)
    entries = parse_parameter_docs(docstring)
    assert list(entries) == [parameter.name for parameter in parameters]
    assert all("\n" in entry for entry in entries.values()), "an entry has a type but no description"
    assert all(parameter.annotation is not parameter.empty for parameter in parameters)
    assert "\nReturns\n" in docstring


@pytest.mark.parametrize("result_class", [cosegment.Result, cosegment.Evaluation])
def test_result_class_documents_every_public_field(result_class):
    docstring = inspect.getdoc(result_class)
    public_names = [field.name for field in fields(result_class) if not field.name.startswith("_")]
    assert [name for name in public_names if f"\n{name} : " not in docstring] == []


def test_public_names_all_resolve():
    assert set(cosegment.__all__) <= set(dir(cosegment))
    assert all(callable(getattr(cosegment, name)) for name in cosegment.__all__)


def test_inherit_parameter_docs_without_docstrings_returns_function():
    script = (
        "from cosegment.core.docstrings import inherit_parameter_docs\n"
        "def add_one(value):\n"
        "    'Add one.'\n"
        "    return value + 1\n"
        "print(inherit_parameter_docs(add_one)(add_one)(1))\n"
    )
    assert subprocess.check_output([sys.executable, "-OO", "-c", script], text=True) == "2\n"


def test_invalid_option_error_names_flag_in_cli_and_parameter_in_python(workspace):
    constraint = "must be 'absent' or 'unlabelled'; got 'x'."
    cli_error = workspace.run_cli_expect_error("run", "photos", "-o", "out", "--empty-masks", "x")
    assert cli_error == f"Error: --empty-masks {constraint}"
    with pytest.raises(cosegment.CosegmentError) as error_info:
        cosegment.segment(workspace / "photos", empty_masks="x")
    assert str(error_info.value) == f"empty_masks {constraint}"
