"""Holds the embedded Redis equal to a real one: in its commands, its scripts, and the ledger that runs on it."""

import asyncio
import re
import uuid

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from redis import ResponseError

from aw_ledger import scripts
from aw_ledger.embedded.interpreter import Interpreter, as_bytes
from aw_ledger.embedded.keyspace import COMMANDS, CommandError, Keyspace
from aw_ledger.ledger import Ledger
from aw_ledger.transport.access import RedisAccess, server_options
from aw_ledger.transport.connection import Connection
from tests.ledger.clock import Clock
from tests.ledger.twins import LIFETIMES, Twins, steps

examples = settings(max_examples=200, deadline=None, suppress_health_check=list(HealthCheck))
word, index = st.sampled_from(["a", "b", "c", "7", "", "é\0"]), st.integers(-5, 5)
score = st.sampled_from([0, 1, 2, -1, 0.5, 1_800_000_000_123])
bound = st.sampled_from(["-inf", "+inf", "0", "1", "(1", "(0.5", "2"])
member_bound = st.sampled_from(["-", "+", "[a", "(a", "[b", "(c"])
limit = st.sampled_from([(), ("LIMIT", 0, 2), ("LIMIT", 1, 1), ("LIMIT", 0, 0)])
reverse, scores = st.sampled_from([(), ("REV",)]), st.sampled_from([(), ("WITHSCORES",)])
FORMS = [
    *((name,) for name in ["EXISTS", "DEL", "UNLINK", "PTTL", "GET", "STRLEN"]),
    *((name,) for name in ["HGETALL", "HLEN", "LLEN", "RPOP", "ZCARD"]),
    *((name, word) for name in ["HGET", "RPUSH", "ZSCORE"]),
    *((name, word, word) for name in ["HMGET", "HSETNX", "HDEL", "ZREM"]),
    *((name, index, index) for name in ["LRANGE", "LTRIM", "ZREMRANGEBYRANK"]),
    *((name, bound, bound) for name in ["ZCOUNT", "ZREMRANGEBYSCORE"]),
    ("PEXPIRE", st.sampled_from([0, 10**8, 2 * 10**8])),
    ("SET", word, st.sampled_from([(), ("PX", 10**8), ("XX", "KEEPTTL")])),
    ("GETRANGE", st.just(0), st.integers(0, 4)),
    ("SETRANGE", st.integers(0, 4), st.just("xy")),
    ("INCRBY", index),
    ("HSET", word, word, word, word),
    ("HINCRBY", word, index),
    ("HINCRBYFLOAT", st.just("sum"), st.sampled_from(["0.25", "3", "1e3"])),
    ("LINDEX", index),
    ("ZADD", st.sampled_from([(), ("GT",)]), score, word, score, word),
    ("ZRANGE", index, index, reverse, scores),
    ("ZRANGE", bound, bound, st.just("BYSCORE"), reverse, limit, scores),
]
"""Each command, with its arguments after the key. A tuple stands for several."""
commands = st.one_of(st.tuples(st.just(name), st.sampled_from("xy"), *args) for name, *args in FORMS)
by_member = st.one_of(
    st.tuples(st.just("ZADD"), st.just("set"), st.just(0), word),
    st.tuples(
        st.just("ZRANGE"), st.just("set"), member_bound, member_bound, st.just("BYLEX"), reverse, limit
    ),
)


@pytest.fixture
def runner():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture
def real(redis_url, runner):
    connection = Connection(server_options(RedisAccess(redis_url)))
    yield lambda *command: runner.run(connection.ask(command))[0]
    runner.run(connection.aclose())


def comparable(call, *args):
    """Errors are equal if they are of one kind."""
    try:
        reply = call(*args)
    except CommandError as error:
        reply = error
    if isinstance(reply, ResponseError | CommandError):
        return re.search("WRONGTYPE|not an integer|user_script", str(reply))[0]
    return reply.encode() if isinstance(reply, str) else reply


def test_every_command_that_the_scripts_use_is_embedded_and_compared():
    used = {name for text in scripts.sources().values() for name in re.findall(r"call\('(\w+)'", text)}
    compared = {name for name, *_ in FORMS} | {"TIME", "SCAN"}
    assert used <= compared == {name.decode() for name in COMMANDS}


@examples
@given(st.lists(commands | commands | by_member, min_size=20, max_size=60))
def test_each_command_answers_as_in_redis(real, sent):
    keyspace, prefix = Keyspace(), uuid.uuid4().hex
    for name, key, *args in sent:
        flat = [part for arg in args for part in (arg if isinstance(arg, tuple) else (arg,))]
        command = [*map(as_bytes, (name, prefix + key, *flat))]
        ours, theirs = comparable(keyspace.execute, *command), comparable(real, *command)
        if name == "PTTL" and ours > 0:
            ours, theirs = round(ours, -6), round(theirs, -6)
        assert ours == theirs, command


def test_a_key_expires_by_the_clock_but_not_during_a_script():
    now = [100.0]
    keyspace = Keyspace(lambda: now[0])
    keyspace.execute(b"SET", b"key", b"value", b"PX", b"1000")
    now[0] = 102.0
    assert (keyspace.execute(b"GET", b"key"), keyspace.execute(b"TIME")) == (b"value", [b"100", b"0"])
    keyspace.read_clock()
    assert keyspace.execute(b"SCAN", b"0", b"MATCH", b"*") == [b"0", []]
    assert (keyspace.values, keyspace.expiries) == ({}, {})


@pytest.mark.parametrize(
    "script",
    [
        "return {1, 2.9, -2.9, true, false, 'text', {}, {{'deep'}}, nil, 'after a nil'}",
        "return 1800000000123456",
        "return nil",
        "return {KEYS[1], #ARGV[1], ARGV[1]}",
        "return {redis.call('GET', KEYS[1]) == false, redis.call('HMGET', KEYS[1], 'a', 'b')[2] == false}",
        "return redis.call('SET', KEYS[1], 'x').ok",
        "redis.call('RPUSH', KEYS[1], 0.25) return redis.call('LRANGE', KEYS[1], 0, -1)",
        "redis.call('SET', KEYS[1], 'x') return string.sub(redis.pcall('HLEN', KEYS[1]).err, 1, 9)",
        "redis.call('SET', KEYS[1], 'x') return redis.call('HLEN', KEYS[1])",
        "redis.call('SET', KEYS[1], 'x') return {(pcall(redis.call, 'HLEN', KEYS[1])), redis.call('GET', KEYS[1])}",
        "return nil .. 'x'",
        "return cjson.decode('{not json')",
        r"""local v = cjson.decode('{"é": [1800000000123456, "\\\\u00e9\\\\u0000", true, false, {}]}') return v['é']""",
        "return cjson.decode(cjson.encode({1800000000123, {tenant = {1, 0.5, -1}}}))[2].tenant",
        "return {string.format('%d', 1800000000123456), 'B' < 'a', '10' < '9', unpack({1, 2})}",
    ],
)
def test_a_script_answers_as_in_redis(real, script):
    key, data = uuid.uuid4().hex.encode(), b"\x00\xff\r\n"
    ours = comparable(Interpreter(Keyspace()).run, script, [key], [data])
    assert ours == comparable(real, "EVAL", script, 1, key, data)


@pytest.fixture
def play(redis_url, runner, monkeypatch):
    clock = Clock(monkeypatch)
    ledgers = [Ledger(access, LIFETIMES, "twins") for access in (None, RedisAccess(redis_url))]
    yield lambda steps: runner.run(Twins(ledgers, clock).play(steps))
    runner.run(ledgers[1].aclose())


@examples
@given(st.lists(steps, min_size=15, max_size=50))
def test_the_ledger_answers_the_same_on_both(play, steps):
    play(steps)
