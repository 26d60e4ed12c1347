"""The limit on the values in a request's JSON."""

import json

import pytest

from aw_bridge.protocol.values import MAX_VALUES, count_values
from tests.bridge.test_requests import read


def values_in(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(values_in, inner))


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "value",
    [
        1,
        [],
        [[], {}, [""], [0]],
        {"a": {"b": [1, None, True]}, "": {}},
        ["a,b", "[{", "[]"],
        ['",[', "\\", [1, 2], '\\",', "\\\\", [3, 4], "\n,"],
        {'k",': "é,\u2028"},
    ],
)
def test_values_are_counted_and_text_is_not(value, indent):
    assert count_values(json.dumps(value, indent=indent).encode()) == values_in(value)


@pytest.mark.parametrize("item", [0, "", [], {}])
def test_a_request_may_have_exactly_the_most_values_allowed(item):
    rows = [item] * (MAX_VALUES - 3)
    assert read({"input": rows}).input == rows
    assert "100,000 JSON values" in read({"input": [*rows, item]}).fault


def test_keys_do_not_count_against_the_limit_on_values():
    assert read({"input": {str(number): "" for number in range(MAX_VALUES - 3)}}).fault == ""


def test_a_refused_request_still_says_whose_it_is_and_who_waits():
    decoys = {"mode": "await", "deadline_ms": 1, "session_id": "other"}
    given = {"rows": [decoys, *[[]] * MAX_VALUES], "text": json.dumps(decoys), "session_id": 7, "mode": "x"}
    awaited = read({"input": given, "deadline_ms": 500})
    assert (awaited.session_id, awaited.awaited, awaited.deadline_ms) == ("7", True, 500)
    assert not read({"input": given, "mode": "fire_and_forget"}).awaited


@pytest.mark.parametrize("start", [b"[", b'{"mode":"\xff",', b'"', b'{"deadline_ms":-,"x":[', b"]]]"])
def test_a_body_that_is_not_json_is_a_fault_however_many_values_it_has(start):
    assert read(start + b"[]," * 2 * MAX_VALUES).fault


@pytest.mark.parametrize("given", [{"text": "hi", "session_id": 7, "rows": [0] * 2000}, [0] * 2000])
def test_a_request_with_many_values_reads_like_any_other(given):
    request, is_object = read({"input": given, "deadline_ms": 5}), isinstance(given, dict)
    assert (request.fault, request.input, request.deadline_ms) == ("", given, 5)
    assert (request.text, request.session_id) == (("hi", "7") if is_object else ("", ""))
    assert "input.session_id" in read({"input": {"session_id": True, "rows": given}}).fault
