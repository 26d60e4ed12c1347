"""What a seed chooses: the topology, the settings, and which stories and faults there are."""

import random
from typing import NamedTuple

from tests.chaos.fleet import Fleet
from tests.chaos.stories import STORIES
from tests.chaos.storm import DATABASE_FAULTS, PROVIDER_FAULTS, Plan
from tests.simulation.servers import Replicated, Single

FAULTS = sorted(
    {*Fleet.FAULTS, *PROVIDER_FAULTS, *Single.NATS_FAULTS, *Single.REDIS_FAULTS, *Replicated.REDIS_FAULTS}
)
_DISPATCHES_IN_A_STORY, _SECONDS_FOR_A_FAULT = 3.5, 1.5


class Conditions(NamedTuple):
    """Of the network, in seconds."""

    latency: float
    spike: float


def choose(seed, dispatches, faults, **given):
    """Half of the seeds have only some of the stories, or of the faults, so that those meet more often."""
    rng = random.Random(f"{seed} choices")

    def some(names):
        return tuple(name for name in names if rng.random() < 0.5) if rng.random() < 0.5 else ()

    rate = dispatches / _DISPATCHES_IN_A_STORY / (max(1, faults) * _SECONDS_FOR_A_FAULT)
    chosen = {
        "replicated": rng.random() < 0.5,
        "replicas": rng.choice((2, 3, 3, 4)),
        "slots": rng.choice((4, 16, 256)),
        "audit": rng.random() < 0.3,
        "fair": rng.random() < 0.85,
        "proceed": rng.random() < 0.2,
        "steady_nats": rng.random() < 0.25,
        "skew": rng.choice((0, 0, 0.1, 2)),
        "stories": some(STORIES),
        "kinds": (kinds := some(FAULTS)) and (*kinds, rng.choice(Fleet.FAULTS)),
        "rate": min(max(rate, 5), 50),
    }
    conditions = Conditions(rng.choice((0.0001, 0.0005, 0.003)), rng.choice((0.002, 0.02, 0.1)))
    chosen["database"] = rng.random() < 0.4
    if kinds and chosen["database"]:
        chosen["kinds"] += some(DATABASE_FAULTS) or DATABASE_FAULTS
    chosen["notify"] = rng.random() < 0.3
    return Plan(dispatches, faults, seed, **chosen | given), conditions
