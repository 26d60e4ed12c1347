"""A BM25 index in memory."""

import time
from collections.abc import Iterable

from tantivy import Document, Index, Occur, Query, SchemaBuilder

from aw_runtime.retrieval.terms import query_terms, terms

_MAX_TERMS = 256
_HEAP_BYTES = 64_000_000


class LexicalIndex:
    """Takes each text with its language. Building it blocks, so do that in a thread."""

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
            time.sleep(0)  # Otherwise the event loop waits 5 ms for the interpreter, each time it wakes.
        writer.commit()
        writer.wait_merging_threads()
        index.reload()
        self._searcher = index.searcher()

    def search(self, query: str, count: int) -> list[int]:
        """The numbers of the texts that match best, the best first."""
        clauses = [
            (Occur.Should, Query.term_query(self._schema, "terms", term, "freq"))
            for term in query_terms(query, self._languages)[:_MAX_TERMS]
        ]
        hits = self._searcher.search(Query.boolean_query(clauses), count, count=False).hits
        numbers = self._searcher.fast_field_values("number", [address for _, address in hits])
        return [int(number or 0) for number in numbers]
