import re
from dataclasses import is_dataclass
from pathlib import Path

import pytest

from cosegment.core.settings import PRESETS, Settings, build_settings, flatten_settings


@pytest.mark.parametrize("preset", PRESETS)
def test_build_settings_preset_applies_values_and_round_trips_as_text(preset):
    settings = build_settings(preset, {})
    assert PRESETS[preset].items() <= flatten_settings(settings).items()
    assert (
        build_settings("balanced", {name: str(value) for name, value in flatten_settings(settings).items()})
        == settings
    )


def test_setting_names_are_unique_across_groups():
    sizes = [len(vars(value)) if is_dataclass(value) else 1 for value in vars(Settings()).values()]
    assert len(flatten_settings(Settings())) == sum(sizes)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"neighbors": 3}, "Did you mean neighbours"),
        ({"neighbours": "2.5"}, "an integer of at least 0"),
        ({"ridge": "nan"}, "a number of at least 0"),
        ({"superpixels": 10**6}, "from 16 to 2000"),
        ({"histogram": "L3"}, "one of l2, scale-free, none"),
        ({"all_present": "maybe"}, "one of true"),
    ],
)
def test_build_settings_invalid_override_reports_constraint(overrides, message):
    with pytest.raises(ValueError, match=message):
        build_settings("balanced", overrides)


def test_settings_reference_lists_every_setting_with_default():
    page = (Path(__file__).parents[2] / "docs/reference/settings.md").read_text()
    documented = dict(re.findall(r"^\| `(\w+)` \| `?([\w.-]+)`? \|", page, re.MULTILINE))
    assert documented.keys() == flatten_settings(Settings()).keys()
    assert build_settings("balanced", documented) == Settings()
