import numpy as np

from cosegment.tasks.instances import instance_editing
from cosegment.tasks.instances.edit_state import EditState


def create_instance_map():
    """Return a large instance with a disconnected component, and a small instance on top of it."""
    instance_map = np.zeros((40, 60), np.uint16)
    instance_map[5:35, 5:35] = 1
    instance_map[10:16, 10:16] = 2
    instance_map[5:10, 50:55] = 1
    return instance_map


def test_find_occluding_instances_returns_only_small_instance_inside_box():
    assert instance_editing.find_occluding_instances(create_instance_map(), (4, 4, 56, 36)) == [2]
    assert (
        instance_editing.find_occluding_instances(create_instance_map(), (9, 9, 17, 17))
        == instance_editing.find_occluding_instances(create_instance_map(), (20, 20, 60, 40))
        == []
    )


def test_add_instance_removes_mostly_covered_instance_and_trims_others():
    mask = np.zeros((40, 60), bool)
    mask[:14, :20] = True
    instance_map = create_instance_map()
    zeros = np.zeros_like(instance_map)
    state = EditState((instance_map > 0).view(np.uint8), instance_map, zeros, zeros)
    result = instance_editing.add_instance(state, mask, 3, 1).instance_map
    assert np.array_equal(result == 3, mask) and np.array_equal(
        result == 1, (create_instance_map() == 1) & ~mask
    )
    assert 2 not in result


def test_split_instance_cut_or_touched_component_preserves_all_pixels():
    cutting_line, touching_line = np.zeros((2, 40, 60), bool)
    cutting_line[26:29] = True
    touching_line[7, 52] = True
    for line, new_instance_pixel in (cutting_line, (33, 20)), (touching_line, (5, 50)):
        result = instance_editing.split_instance(create_instance_map(), 1, line, 3)
        assert np.array_equal(np.isin(result, (1, 3)), create_instance_map() == 1)
        assert (result[new_instance_pixel], result[6, 6]) == (3, 1)
