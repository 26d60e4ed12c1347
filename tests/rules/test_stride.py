"""How a replica shares its slots between the tenants that wait in it."""

from collections import Counter

import pytest

from aw_serve.sharing.stride import StrideScheduler


def turns(scheduler, count, weights, slots=1, in_use=None):
    return Counter(scheduler.choose(weights, slots, in_use or {}) for _ in range(count))


@pytest.mark.parametrize("weights", [{"a": 3, "b": 1}, {"a": 0.3, "b": 0.1}])
def test_turns_go_by_weight(weights):
    assert turns(StrideScheduler(), 40, weights) == {"a": 30, "b": 10}


def test_a_tenant_gains_no_credit_while_it_is_idle():
    turns(scheduler := StrideScheduler(), 50, {"a": 1})
    assert turns(scheduler, 20, {"a": 1, "b": 1}) == {"a": 10, "b": 10}


def test_a_tenant_that_has_its_share_of_the_slots_is_skipped():
    assert turns(StrideScheduler(), 5, {"slow": 1, "quick": 1}, 8, {"slow": 4, "quick": 3}) == {"quick": 5}
