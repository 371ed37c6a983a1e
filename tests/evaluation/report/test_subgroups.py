from mmdet_wsal.evaluation.report.subgroups import EMPTY_GROUP, MAX_GROUPS, POOLED_GROUP, group_values


def test_group_values_ignores_case_and_spacing():
    assert group_values(["GE", "ge ", "", "Canon", "GE", " "]) == {"Canon": [3], "GE": [0, 1, 4], EMPTY_GROUP: [2, 5]}


def test_group_values_numbers_sort_naturally_or_become_quartiles():
    assert list(group_values(["10", "4b", "5", "4A", "-2", "3"])) == ["-2", "3", "4A", "4b", "5", "10"]
    assert group_values(["1", "1.0", "site 10", "1", "site 2"]) == {"1": [0, 1, 3], "site 2": [4], "site 10": [2]}
    ages = [*map(str, range(30, 70)), "unknown"]
    assert list(group_values(ages)) == ["30 to 39", "40 to 49", "50 to 59", "60 to 69", "unknown"]


def test_group_values_rare_values_are_pooled_without_loss():
    groups = group_values([f"site {i}" for i in range(30)] + ["zurich"] * 5)
    assert len(groups) == MAX_GROUPS + 1
    assert (len(groups["zurich"]), len(groups[POOLED_GROUP])) == (5, 11)
    assert sorted(index for indices in groups.values() for index in indices) == list(range(35))
