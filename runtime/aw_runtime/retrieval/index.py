"""A BM25 index in memory."""

import math
import re
import time
from collections.abc import Iterable
from itertools import islice

from tantivy import Document, Index, Occur, SchemaBuilder
from tantivy import Query as Search

from aw_runtime.engine.parts import Query
from aw_runtime.retrieval.terms import earlier_terms, query_terms, terms

_MAX_TERMS = 256
_HEAP_BYTES = 64_000_000
_EARLIER_SHARE, _MIN_WORTH, _MAX_WORTH = 0.95, 0.5, 1.3
_QUESTION = re.compile("[?\uff1f\u061f]")


class LexicalIndex:
    """An index of (text, language) pairs. Building it blocks, so do that in a thread."""

    def __init__(self, texts: Iterable[tuple[str, str]]) -> None:
        builder = SchemaBuilder()
        builder.add_text_field("terms", tokenizer_name="whitespace", index_option="freq")
        builder.add_integer_field("number", fast=True)
        self._schema = builder.build()
        self._languages: set[str] = set()
        index = Index(self._schema)
        index.config_reader("manual")
        writer = index.writer(_HEAP_BYTES, num_threads=1)
        for number, (text, language) in enumerate(texts):
            self._languages.add(language)
            writer.add_document(Document(terms=" ".join(terms(text, language)), number=number))
            time.sleep(0)  # Release the GIL, or the event loop waits 5 ms for it each time it wakes.
        writer.commit()
        writer.wait_merging_threads()
        index.reload()
        self._searcher = index.searcher()
        self._rare_word_score = 2 * math.log1p(self._searcher.num_docs)
        """Roughly the score of a word that only one text has."""

    def search(self, query: Query, count: int) -> list[int]:
        """The numbers of the texts that match best, the best first."""
        own = dict.fromkeys(query_terms(query.message, self._languages)[:_MAX_TERMS], 1.0)
        alone = self._hits(own, count)
        is_remark = not (alone or _QUESTION.search(query.message) or len(query.message.split()) > 2)
        if is_remark or not query.earlier:  # Such as "thanks".
            return [*alone]
        earlier = earlier_terms(query.earlier, self._languages, own)
        before, own_best = self._hits(earlier, 1), max(alone.values(), default=0)
        # Earlier words add almost as much as the message's best match, up to about one rare word's worth.
        worth = min(
            _MAX_WORTH * self._rare_word_score,
            max(_EARLIER_SHARE * own_best, _MIN_WORTH * self._rare_word_score),
        )
        boost = worth / max(before.values(), default=1)
        together = self._hits(own | {term: weight * boost for term, weight in earlier.items()}, count)
        # The message may change the subject, or it may only continue the old one. So the best match for the message
        # is always kept, and so is the best for the earlier words unless the message matches strongly.
        stands_alone = own_best >= _MAX_WORTH * self._rare_word_score
        reserved = [*islice(alone, 1), *(() if stands_alone else before)]
        ranked = [*dict.fromkeys([*reserved[:stands_alone], *together, *reserved])]
        chosen = [*dict.fromkeys([*ranked[:1], *reserved, *ranked])][:count]
        return sorted(chosen, key=ranked.index)

    def _hits(self, weights: dict[str, float], count: int) -> dict[int, float]:
        """The best matches, best first, as a map from each text's number to its score."""
        clauses = [
            (Occur.Should, Search.boost_query(Search.term_query(self._schema, "terms", term, "freq"), weight))
            for term, weight in weights.items()
        ]
        hits = self._searcher.search(Search.boolean_query(clauses), count, count=False).hits
        numbers = self._searcher.fast_field_values("number", [address for _, address in hits])
        return {int(number or 0): score for number, (score, _) in zip(numbers, hits, strict=True)}
