from itertools import count

import pytest

from tests.bench.figures import Figure, alternate, table


@pytest.mark.parametrize(
    ("figure", "met"),
    [
        (Figure("", "s", [1, 13, 99], [9, 10, 11], at_most=1.3), True),
        (Figure("", "s", [1, 14, 15], [9, 10, 99], at_most=1.3), False),
        (Figure("", "MiB", [56], at_most=55), False),
        (Figure("", "", [120, 120, 121], exactly=120), False),
        (Figure("", "", [0, 0], exactly=0), True),
        (Figure("", "s", [1], [2]), None),
    ],
)
def test_a_target_is_judged_by_medians_and_a_count_by_every_sample(figure, met):
    assert figure.met is met


def test_work_and_floor_take_turns():
    assert alternate(3, *[count().__next__] * 2) == [[0, 2, 4], [1, 3, 5]]


def test_a_miss_stands_out_in_the_table():
    row = table([("node", Figure("start", "s", [3, 4, 5], [2], at_most=1.3))]).splitlines()[-1]
    assert row == "| `node` | start | 4 s (3 to 5) | 2 s | 2.00 x | ≤ 1.3 x | **no** |"
