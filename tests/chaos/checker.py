"""Judges a run by what callers were sent and what the tools logged. It never reads the ledger."""

import json
from collections import Counter, defaultdict
from itertools import groupby


def check(sessions, answers, effects, queued):
    """`sessions` maps each dispatch to its session, and `answers` maps it to every body sent for it."""
    writes = Counter((effect["dispatch"], effect["step"]) for effect in effects)
    lost, different, turns = [], [], defaultdict(list)
    for dispatch, session in sessions.items():
        bodies = answers.get(dispatch, [])
        if len({json.dumps(body, sort_keys=True) for body in bodies}) > 1:
            different.append(dispatch)
        if bodies and bodies[0]["ok"] and writes[dispatch, 1] and writes[dispatch, 2]:
            turns[session].append(bodies[0]["output"]["reply"])
        elif not bodies or bodies[0].get("error", {}).get("code") != "needs_reconciliation":
            lost.append(dispatch)

    writers = defaultdict(list)
    for effect in effects:
        writers[effect["session"]].append(effect["dispatch"])
    interleaved = {
        session for session, order in writers.items() if len(list(groupby(order))) > len(set(order))
    }
    same_history = {session for session, numbers in turns.items() if len(numbers) > len(set(numbers))}
    return {
        "lost": len(lost),
        "writes run twice": sum(count > 1 for count in writes.values()),
        "dispatches with different answers": len(different),
        "sessions with overlapping turns": len(interleaved | same_history),
        "left in the queue": queued,
    }
