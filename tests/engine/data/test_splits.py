import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conceptrt.engine.data.image_record import ImageRecord
from conceptrt.engine.data.splits import split_by_group


@pytest.mark.parametrize(("count", "sizes"), [(20, [10, 6, 4]), (40, [20, 12, 8]), (500, [50, 40, 40])])
def test_split_follows_fractions_up_to_limits(count, sizes):
    records = [ImageRecord(b"", "", digest=str(index)) for index in range(count)]
    assert [len(split) for split in split_by_group(records, (5, 3, 2), (50, 40, 40))] == sizes


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.integers(0, 15), max_size=120))
def test_no_group_spans_two_splits(groups):
    splits = split_by_group([ImageRecord(b"", "", group=str(group)) for group in groups], (5, 3, 2), (20, 10, 10))
    groups_by_split = [{groups[index] for index in split} for split in splits]
    assert sum(map(len, groups_by_split)) == len(set().union(*groups_by_split))
    assert all(len(split) <= limit for split, limit in zip(splits, (20, 10, 10), strict=True))
