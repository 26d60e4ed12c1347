"""Ranks a user's facts. They are few and short, so an index would cost more than it saves."""

import math
from collections import Counter
from functools import partial

from aw_runtime.engine.parts import Fact, Memory, Query
from aw_runtime.engine.usercode import in_thread
from aw_runtime.retrieval.memory_tools import fact_key
from aw_runtime.retrieval.terms import earlier_terms, guess_language, terms

_EARLIER_WEIGHT = 0.3


async def best_facts(memory: Memory, query: Query, count: int) -> list[Fact]:
    """Choose the facts that match best, and then the newest, since a fact may matter without sharing a word.

    The result is oldest first, so that a correction follows what it corrects.
    """
    distinct: dict[str, Fact] = {}
    for fact in await memory.facts():
        distinct.setdefault(fact_key(fact.text), fact)
    facts = [*distinct.values()]
    ranked: list[Fact] = await in_thread(partial(_ranked, facts, query))
    chosen = set(ranked[:count])
    return [fact for fact in reversed(facts) if fact in chosen]


def _ranked(facts: list[Fact], query: Query) -> list[Fact]:
    language = guess_language(" ".join([query.message[:200], *(f.text for f in facts[:20])])) or "english"
    asked = dict.fromkeys(terms(query.message, language), 1.0)
    asked |= {t: _EARLIER_WEIGHT * w for t, w in earlier_terms(query.earlier, [language], asked).items()}
    shared = {fact: asked.keys() & terms(fact.text, language) for fact in facts}
    frequency = Counter(term for found in shared.values() for term in found)

    def score(fact: Fact) -> float:
        return math.fsum(asked[term] * math.log1p(len(facts) / frequency[term]) for term in shared[fact])

    return sorted(facts, key=lambda fact: -score(fact))
