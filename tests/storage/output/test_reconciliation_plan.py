"""The pure planning step of correction reconciliation."""

from dataclasses import replace

from cosegment.storage.output.corrections import (
    CorrectionBinding,
    ImageIdentity,
    assign_target_names,
    plan_reconciliation,
)

ORPHAN_PREFIX = "shelved/2/"


def make_binding(name, image_key, orphan_prefix=""):
    return CorrectionBinding(name, (image_key,), "", "", (), orphan_prefix=orphan_prefix)


def make_identities(**keys_by_name):
    return {name: ImageIdentity(key, "", "", lambda: None) for name, key in keys_by_name.items()}


def test_assign_target_names_prefers_current_name_then_unused_name():
    first, second, third, unmatched = (make_binding(name, "x") for name in "bcde")
    candidates = {first: ["a", "b"], second: ["b", "z"], third: ["y", "z"], unmatched: []}
    assert assign_target_names(candidates) == {first: "b", second: "z", third: "y"}


def test_plan_for_unchanged_image_has_no_moves():
    binding = make_binding("a", "x")
    plan = plan_reconciliation([binding], make_identities(a="x"), {binding: "a"}, {}, [], ORPHAN_PREFIX)
    assert plan.active_bindings == [binding]
    assert not (plan.has_moves or plan.orphan_moves or plan.orphan_targets)


def test_plan_for_swapped_names_moves_files_through_orphan_directory():
    bindings = [make_binding("a", "x"), make_binding("b", "y")]
    target_names = dict(zip(bindings, "ba", strict=True))
    displaced_files = {binding: ["accepted"] for binding in bindings}
    identities = make_identities(a="y", b="x")

    plan = plan_reconciliation(bindings, identities, target_names, displaced_files, [], ORPHAN_PREFIX)

    orphans = [replace(binding, orphan_prefix=ORPHAN_PREFIX) for binding in bindings]
    assert plan.transitional_bindings == bindings + orphans
    assert plan.orphan_moves == [(f"accepted/{name}.png", f"shelved/2/accepted/{name}.png") for name in "ab"]
    assert plan.orphan_targets == dict(zip(orphans, "ba", strict=True))
    assert plan.active_bindings == [make_binding("b", "x"), make_binding("a", "y")]
    assert plan.has_moves


def test_plan_for_replaced_image_binds_remaining_file_to_new_image():
    binding = make_binding("a", "x")
    identities = make_identities(a="y")
    plan = plan_reconciliation([binding], identities, {}, {binding: ["scribbles"]}, ["a"], ORPHAN_PREFIX)
    assert plan.active_bindings == [make_binding("a", "y")]
    assert plan.orphan_targets == {make_binding("a", "x", ORPHAN_PREFIX): None}


def test_plan_prefers_active_binding_over_orphan_with_same_target():
    orphan = make_binding("old", "x", "shelved/1/")
    active = make_binding("a", "y")
    target_names = {orphan: "a", active: "a"}
    plan = plan_reconciliation([orphan, active], make_identities(a="y"), target_names, {}, [], ORPHAN_PREFIX)
    assert plan.active_bindings == [active]
    assert plan.orphan_targets == {orphan: "a"}
