from itertools import combinations, product

import pytest

from tests.support.pairs import covering_pairs


@pytest.mark.parametrize("sizes", [(3, 2), (2, 2, 2), (4, 6, 2), (7, 6, 2, 3)])
def test_every_pair_is_covered_by_about_as_many_cases_as_the_two_largest_settings_need(sizes):
    cases = covering_pairs(*map(range, sizes))
    for first, second in combinations(range(len(sizes)), 2):
        met = {(case[first], case[second]) for case in cases}
        assert met == set(product(range(sizes[first]), range(sizes[second])))
    *_, smaller, largest = sorted(sizes)
    assert len(cases) <= 1.1 * smaller * largest


def test_a_forbidden_case_is_left_out_and_its_allowed_pairs_are_still_covered():
    cases = covering_pairs("ab", "cd", "ef", where=lambda first, second, _: first + second != "ac")
    met = {"".join(pair) for case in cases for pair in combinations(case, 2)}
    assert met == {"ad", "bc", "bd", "ae", "af", "be", "bf", "ce", "cf", "de", "df"}
