import numpy as np

from conceptrt.engine.evaluation.group_accuracy import find_worst_group, list_groups, summarize_groups

LABELS = ["boat"] * 20 + ["car"] * 2 + ["tree"] * 20
HAS_CONCEPT = [True] * 10 + [False] * 10 + [True] * 22
IS_CORRECT = np.array([True] * 15 + [False] * 7 + [True] * 20)


def test_worst_group_is_neither_dropped_for_its_size_nor_pooled_with_another_class():
    groups = summarize_groups(list_groups(LABELS, HAS_CONCEPT), "mark", IS_CORRECT, np.arange(42))
    rows = [(group.label, group.has_concept, group.photos, group.accuracy) for group in groups]
    assert rows == [("boat", True, 10, 1), ("boat", False, 10, 0.5), ("car", True, 2, 0), ("tree", True, 20, 1)]
    assert find_worst_group(groups) is groups[2]
