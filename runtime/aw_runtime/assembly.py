"""Puts an agent's toolkit together. The code of a feature is imported only if the agent has that feature."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aw_runtime.core.features import Embedding, KnowledgeSpec
from aw_runtime.core.spec import AgentSpec
from aw_runtime.engine.parts import Knowledge
from aw_runtime.engine.resources import Toolkit
from aw_runtime.engine.team import tool_names
from aw_runtime.engine.tools import Tool, as_tool, provider_name

if TYPE_CHECKING:
    from aw_runtime.retrieval.library import Corpus
    from aw_runtime.retrieval.vectors import Vectors

_GREENTIC_ONLY = ("provider.knowledge.extension", "provider.knowledge.chronicle-index")


class Faults(ValueError):
    """All that is wrong with an agent, a line for each."""

    def __str__(self) -> str:
        return "; ".join(self.args)


@contextmanager
def noted(faults: list[str]) -> Iterator[None]:
    """Add a block's TypeError or ValueError to `faults` and go on, so that all can be reported at once."""
    try:
        yield
    except (TypeError, ValueError) as error:
        faults += error.args if isinstance(error, Faults) else [str(error)]


class Assembler:
    """Makes the toolkits of one pack's agents, which share their search indexes. Its methods block.

    `find` takes a name and the setting that has it, and gives the user's object or raises ValueError.
    """

    def __init__(self, folder: Path, find: Callable[[str, str], Any]) -> None:
        self._folder, self._find = folder, find
        self._corpora: dict[str, Corpus] = {}
        self._libraries: dict[str, Knowledge] = {}

    def toolkit(self, spec: AgentSpec, tools: Iterable[Tool], middleware: Iterable[object]) -> Toolkit:
        toolkit = Toolkit.build(spec, tools, middleware)
        faults: list[str] = []
        if spec.guardrails or spec.redact:
            toolkit = self._with_guards(toolkit, spec, faults)
        if spec.knowledge:
            with noted(faults):
                toolkit = replace(toolkit, knowledge=self._knowledge(spec.knowledge, toolkit))
        if faults:
            raise Faults(*faults)
        toolkit.warnings.extend(
            f"tools: its own {name} takes the place of the call to the agent"
            for name in tool_names(spec)
            if name in toolkit.tools
        )
        return _with_memory(toolkit, spec) if spec.memory else toolkit

    def _with_guards(self, toolkit: Toolkit, spec: AgentSpec, faults: list[str]) -> Toolkit:
        from aw_runtime.guards.assemble import guardrail_hooks, redacting_function
        from aw_runtime.guards.redactor import KINDS, Redactor

        inbound, outbound, functions = [], [], []
        for ref in spec.guardrails or ():
            with noted(faults):
                hooks = guardrail_hooks(ref, self._find)
                inbound += hooks.inbound
                outbound += hooks.outbound
                toolkit.warnings.extend(hooks.warnings)
        kinds = [name.lower() for name in spec.redact or ()]
        for name in (name for name in spec.redact or () if name not in KINDS):
            # `IBAN` is a built-in kind, so the pack needn't have a function of that name.
            with suppress(ValueError) if name.lower() in KINDS else noted(faults):
                functions.append(redacting_function(name, self._find))
        redactor = Redactor(kinds, functions, spec.limits.tool_timeout) if kinds else None
        return replace(toolkit, inbound=inbound, outbound=outbound, redactor=redactor)

    def _knowledge(self, spec: KnowledgeSpec, toolkit: Toolkit) -> Knowledge | None:
        if spec.tool:
            from aw_runtime.retrieval.by_tool import ToolSearch

            if spec.embedding and not spec.embedding.is_greentic:
                raise ValueError("knowledge: `tool` does the search by itself; remove `embedding`")
            listed = toolkit.tools.get(provider_name(spec.tool))
            return ToolSearch(listed or as_tool(self._find(spec.tool, "knowledge.tool"), spec.tool))
        if (provider := (spec.knowledge or {}).get("provider")) in _GREENTIC_ONLY:
            raise ValueError(
                f"knowledge: only Greentic can search `{provider}`; write a read tool in tools.py that takes "
                "the query and returns a list of {text, source}, and add `tool: ITS_NAME` under `knowledge`"
            )
        if not (folder := self._folder / spec.path).is_dir():
            advice = f"make the folder {folder}, and put the documents in it"
            if "path" in spec.model_fields_set or not _is_greentic(spec):
                raise ValueError(f"knowledge.path: {advice}")
            toolkit.warnings.append(f"knowledge: there is nothing to search; {advice}")
            return None
        return self._library(folder, spec, toolkit.warnings)

    def _library(self, folder: Path, spec: KnowledgeSpec, warnings: list[str]) -> Knowledge:
        from aw_runtime.retrieval.library import Corpus, Library

        corpus = self._corpora[spec.path] = self._corpora.get(spec.path) or Corpus(folder)
        warnings += [f"knowledge: {warning}" for warning in corpus.warnings]
        if not corpus.passages:
            warnings.append(f"knowledge: {folder} has no text to search")
        if (key := spec.model_dump_json(include={"path", "embedding"})) not in self._libraries:
            self._libraries[key] = Library(corpus, _vectors(spec.embedding, corpus, warnings))
        return self._libraries[key]


def _vectors(embedding: Embedding | None, corpus: "Corpus", warnings: list[str]) -> "Vectors | None":
    if not (embedding and corpus.passages):
        return None
    from aw_runtime.retrieval.library import in_full
    from aw_runtime.retrieval.vectors import EmbeddingError, Vectors

    try:
        return Vectors(embedding, [*map(in_full, corpus.passages)])
    except EmbeddingError as error:
        warnings.append(f"knowledge.embedding: the search is only lexical; {error}")
        return None


def _is_greentic(spec: KnowledgeSpec) -> bool:
    """Whether the setting is Greentic's. Such documents were in an archive, so their folder may not exist yet."""
    return bool(spec.knowledge or (spec.embedding and spec.embedding.is_greentic))


def _with_memory(toolkit: Toolkit, spec: AgentSpec) -> Toolkit:
    from aw_runtime.retrieval.memory_tools import LONG_TERM, SHORT_TERM

    assert spec.memory
    offered = SHORT_TERM * spec.memory.short_term + LONG_TERM * spec.memory.long_term
    ours = {tool.schema.name: tool for tool in offered if tool.schema.name not in toolkit.tools}
    toolkit = replace(toolkit, tools=toolkit.tools | ours, memory_tools=frozenset(ours))
    if spec.memory.long_term:
        from aw_runtime.retrieval.facts import best_facts

        return replace(toolkit, best_facts=best_facts)
    return toolkit
