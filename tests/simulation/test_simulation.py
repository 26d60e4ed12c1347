"""Fixed seeds of the simulator. Each runs in a process of its own, since it takes over the clock for good."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos.sabotage import SABOTAGES

SHORT = "--dispatches 300 --faults 8"
SEEDS = {
    "single servers": f"--seed 1 {SHORT}",
    "sentinels, with clocks that differ": f"--seed 3 {SHORT}",
    "a backlog": f"--seed 6 {SHORT}",
    "a database, and notifications": f"--seed 2 {SHORT} --set database=true --set notify=true",
    "no Redis, and proceed": f"--seed 7 {SHORT} --set proceed=true",
    "a forget under way was taken for one that a restore had lost": (
        "--seed 12 --dispatches 300 --faults 3 --set rate=19.047619047619047"
    ),
    "a turn ended while a user's turns were being read, and kept its result": (
        "--seed 4 --dispatches 60 --faults 0 --story forget --story forget_a_user --story withdrawal"
        " --set rate=11.428571428571427"
    ),
    "proceed refused a resume that had begun": (
        "--seed 105 --dispatches 400 --faults 16 --story approval --fault kill --fault cut_redis"
        " --fault silent_redis --set proceed=true --set replicas=2 --set patience=20 --set database=false"
    ),
    "a failover undid a takeover or a hand-back that had been answered": (
        "--seed 1 --story takeover --fault lagging_failover --fault split_brain --dispatches 100 --faults 2"
        " --set replicated=true --set proceed=false --set database=false --set notify=false --set rate=5"
    ),
    "under proceed, notices stayed unsent when Redis went away just after their commit": (
        "--seed 3 --story queue --fault cut_redis --dispatches 300 --faults 10 --set rate=20 --set proceed=true"
        " --set notify=true --set database=false --set replicas=2 --set slots=256"
    ),
}
"""When a seed fails, add the command that it prints, under the name of the fault."""
LONG_SEEDS = {
    "a failover took a session from its user's list": (
        "--seed 8 --dispatches 600 --faults 10 --story forget --story forget_a_user --story withdrawal"
    ),
    "a stream skipped a run whose events NATS had lost": (
        "--seed 1 --story stream --fault kill_nats --fault cut_nats --fault stall --fault kill --dispatches 700"
        " --faults 25 --set notify=false --set proceed=false --set database=false"
    ),
    "a failover kept a run, and dropped it from the record's list": (
        "--seed 1 --story queue --fault split_brain --fault lagging_failover --dispatches 600 --faults 8"
        " --set database=true --set slots=256 --set rate=10 --set replicated=true --set proceed=false"
    ),
    "a replica that was cut off from an attachment failed its turn": "--seed 24 --dispatches 2500 --faults 25",
}
"""Those of more than 500 dispatches, which CI leaves out."""

CALM, QUEUE = (
    "--dispatches 40 --faults 0 --story",
    "--story queue --dispatches 300 --faults 8 --set rate=20 --fault",
)
NOTICED = {
    "fencing": (
        "--story queue --dispatches 300 --faults 14 --set rate=12 --fault stall --set database=false"
        " --set notify=false --set replicated=false --set slots=256 --set replicas=2",
        "writes run twice",
    ),
    "intent": (f"{QUEUE} kill", "writes run twice"),
    "replication": (f"{QUEUE} lagging_failover --fault kill --set replicated=true", "writes run twice"),
    "tenants": (f"{CALM} queue", "answers with another sessions text"),
    "owed": (f"{CALM} webhook", "waiting requesters left unanswered"),
    "holding": (f"{CALM} sleep", "waiting requesters told another outcome"),
    "cancel": (f"{CALM} cancel", "writes after a true cancel"),
    "approval": (f"{CALM} approval", "writes without their approval"),
    "edit": (f"{CALM} approval", "writes without their approval"),
    "count": (f"{CALM} two_people", "payouts without two people"),
    "check": (f"{CALM} checked", "lost"),
    "takeover": (f"{CALM} takeover", "turns that went to the wrong side of a takeover"),
    "notifications": (f"{CALM} approval --set notify=true", "notifications that were lost"),
    "forget": (f"{CALM} forget", "forgotten text that remained"),
    "sides": (
        "--story rollout --dispatches 100 --faults 4 --fault change_pack",
        "sessions on both sides of a rollout",
    ),
    "cursors": (f"{CALM} stream", "streams with a gap or a repeat"),
    "timers": (f"{CALM} sleep", "timers that did not fire or fired early"),
    "queue": (f"{CALM} queue", "sessions stuck at the end"),
    "record": (f"{CALM} queue --set database=true", "ended runs that are not in the record once"),
    "erasure": (f"{CALM} forget_a_user --set database=true", "forgotten text in the record"),
    "streams": (f"{CALM} forget_a_user", "forgotten text in the results stream"),
    "sharing": (f"{CALM} forget_a_user", "forgotten text that remained"),
}
QUICK = ("approval", "forget")
"""The sabotages that CI tries."""


def simulate(arguments, **env):
    """The last line, and all that was said before it."""
    done = subprocess.run(
        [sys.executable, "-m", "tests.simulation", *arguments.split()],
        cwd=Path(__file__).parents[2],
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    assert done.stdout, done.stderr
    last = json.loads(done.stdout.splitlines()[-1])
    assert done.returncode == bool(last["failed"])
    return last, done.stderr


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "name", [*SEEDS, *(pytest.param(name, marks=pytest.mark.long) for name in LONG_SEEDS)]
)
def test_a_seed_breaks_no_promise(name):
    last, said = simulate((SEEDS | LONG_SEEDS)[name])
    assert last["failed"] == [], said


def test_a_seed_gives_the_same_trace_in_any_process():
    run = "--dispatches 100 --faults 4 --set replicated=true --set database=true --seed"
    first, again, other = (
        simulate(f"{run} {seed}", PYTHONHASHSEED=salt, TZ=zone)[0]
        for seed, salt, zone in ((2, "1", "UTC"), (2, "2", "Asia/Tokyo"), (3, "1", "UTC"))
    )
    assert ([*first], first) == (["seed", "dispatches", "faults", "failed", "trace"], again)
    assert other["trace"] != first["trace"]


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "sabotage", [name if name in QUICK else pytest.param(name, marks=pytest.mark.long) for name in SABOTAGES]
)
def test_each_sabotage_is_found_and_its_story_is_told(sabotage):
    """A sabotage that needs a fault to strike at the right moment may take a few seeds."""
    load, check = NOTICED[sabotage]
    for seed in range(1, 6):
        arguments = f"--seed {seed} --sabotage {sabotage} {load} --set proceed=false --set patience=20"
        last, said = simulate(arguments)
        if check in last["failed"]:
            break
    assert (check in last["failed"], "unexpected errors" in last["failed"]) == (True, False), last
    assert f"To repeat this: ./scripts/simulate {arguments}" in said
    assert f"{check}: " in said
