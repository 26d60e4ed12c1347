"""Imports a pack's `tools.py`, and looks up the names that agent files use. Call these in a thread: they block."""

import difflib
import inspect
import re
import traceback
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from aw_runtime.assembly import Assembler, noted
from aw_runtime.engine.faults import scrub, text_of
from aw_runtime.engine.resources import Toolkit
from aw_runtime.engine.tools import MethodTool, Tool, as_tool, provider_name
from aw_runtime.engine.usercode import check_parameters
from aw_serve.packs.agent_file import AgentFile, ToolRef
from aw_serve.packs.fault import PackFault
from aw_serve.packs.listing import Listing
from aw_serve.packs.modules import PackModules

_KINDS = {"flow": "flow", "component": "component", "sorla": "SoRLa service", "a2a": "A2A agent"}


def import_tools(modules: PackModules) -> dict[str, Any]:
    """Import `tools.py` and return its namespace, which is empty if the pack has no such file."""
    path = next((path for path in modules.code if path.with_suffix("") == Path("tools")), None)
    if path is None:
        return {}
    try:
        code = vars(modules.import_file(path))
        _check_lifespan(code.get("lifespan"))
    except BaseException as error:
        modules.unload()
        raise PackFault(_import_fault(error, modules.folder, modules.folder / path)) from None
    return code


def _check_lifespan(lifespan: Any) -> None:
    if lifespan is not None:
        check_parameters(lifespan, "lifespan")
        if inspect.isasyncgenfunction(lifespan) or inspect.iscoroutinefunction(lifespan):
            raise TypeError("put @asynccontextmanager on lifespan, and yield the deps")


def _import_fault(error: BaseException, folder: Path, path: Path) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).is_relative_to(folder)]
    place = f"{frames[-1].filename}: line {frames[-1].lineno}" if frames else path
    fault = f"{place}: {type(error).__name__}: {scrub(text_of(error))}"
    if isinstance(error, ModuleNotFoundError) and (folder / f"{error.name}.py").exists():
        fault += f"; write `from . import {error.name}`"
    return fault


class PackCode:
    """Builds agents' toolkits from the namespace of a pack's `tools.py`."""

    def __init__(self, folder: Path, code: Mapping[str, Any]) -> None:
        self._folder, self._code, self._assembler = folder, code, Assembler(folder, partial(_named, code))

    def toolkit(self, listing: Listing, from_mcp: Mapping[int, Tool]) -> Toolkit:
        """Build an agent's toolkit, or raise one PackFault that lists everything missing.

        `from_mcp` holds the MCP tools by their index in the file's `tools`. MCP tools that aren't in it are left out.
        """
        file, spec, faults, tools, middleware = listing.file, listing.spec, list[str](), [], []
        assert file and spec
        for place, ref in enumerate(file.tools):
            with noted(faults):
                if found := from_mcp.get(place) or self._tool(ref, file):
                    tools.append(_with_overrides(found, ref))
                elif file.knowledge and file.knowledge.tool == ref.tool_name and ref.mcp_server:
                    spec = spec.model_copy(update={"knowledge": None})
        for name in file.middleware:
            with noted(faults):
                middleware.append(_named(self._code, name, "middleware"))
        with noted(faults):
            toolkit = self._assembler.toolkit(spec, tools, middleware)
        if faults:
            raise PackFault(*(f"{listing.where}: {fault}" for fault in dict.fromkeys(faults)))
        if (
            not file.knowledge
            and "knowledge" in file.model_fields_set
            and (self._folder / "knowledge").is_dir()
        ):
            toolkit.warnings.append(
                "knowledge: it is off; to search the folder `knowledge`, add `path: knowledge`"
            )
        return toolkit

    def _tool(self, ref: ToolRef, file: AgentFile) -> Tool | None:
        """Return the Python tool that `ref` names, or None for an MCP tool, an agent or a built-in tool."""
        if ref.agent is not None:
            return None
        name, kind = ref.tool_name, ref.extension_id.partition(":")[0]
        if ref.mcp_server is not None:
            if ref.mcp_server in file.mcp_servers:
                return None
            server = f'{{"{ref.mcp_server}": {{"url": "https://..."}}}}'
            raise ValueError(
                f"tools: {name} needs the server `{ref.mcp_server}`; add it to mcp_servers, as {server}"
            )
        if name.partition(".")[0] not in self._code:
            if name in _built_in(file):
                return None
            if ref.extension_id and (function := re.sub(r"\W", "_", name)) not in self._code:
                raise ValueError(
                    f"tools: only Greentic can run `{name}`, of the {_KINDS.get(kind, 'extension')} "
                    f'`{ref.extension_id}`; in tools.py, write @tool(effect="read", "idempotent" or "write") '
                    f"def {function}({', '.join(_parameters(ref))})"
                )
            if ref.extension_id:  # Greentic's tool names need not be valid in Python.
                found = as_tool(self._code[function], function)
                return replace(found, schema=replace(found.schema, name=provider_name(name)))
        return _function(self._code, name, file.tools)


def _built_in(file: AgentFile) -> list[str]:
    short, long = (file.memory.short_term, file.memory.long_term) if file.memory else (False, False)
    return (
        ["remember", "recall"] * short
        + ["save_memory", "recall_memory", "forget_memory"] * long
        + ["end_conversation"] * bool(file.conversational)
        + ["transfer_to_human"] * bool(file.human_handoff)
    )


def _parameters(ref: ToolRef) -> list[str]:
    found = ref.input_schema.get("properties") if isinstance(ref.input_schema, dict) else None
    return [*found] if isinstance(found, dict) else ["..."]


def _named(code: Mapping[str, Any], name: str, key: str) -> Any:
    if name in code:
        return code[name]
    holder, _, attribute = name.rpartition(".")
    if holder.partition(".")[0] in code:
        try:
            return getattr(_named(code, holder, key), attribute)
        except AttributeError:
            raise ValueError(f"{key}: `{holder}` has no `{attribute}`") from None
    for holder, value in code.items():
        if isinstance(inspect.getattr_static(type(value), name, None), Tool | MethodTool):
            raise ValueError(f"{key}: `{name}` is a method; write `{holder}.{name}`")
    for holder, value in code.items():
        if inspect.isclass(value) and isinstance(
            inspect.getattr_static(value, name, None), Tool | MethodTool
        ):
            raise ValueError(
                f"{key}: `{name}` is a method; make an instance of {holder}, and write `INSTANCE.{name}`"
            )
    nearest = difflib.get_close_matches(name, [name for name in code if not name.startswith("_")], 1)
    advice = f"did you mean `{nearest[0]}`?" if nearest else "define it there"
    if not code:
        advice = "the pack has no such file, so add one"
    if key == "tools" and not nearest:
        advice += ', or for an MCP tool write {extension_id: "mcp:SERVER", tool_name: ...}'
        advice += f", or for an agent {{agent: {name.removeprefix('ask_')}}}"
    raise ValueError(f"{key}: `{name}` is not in the pack's tools.py; {advice}")


def _function(code: Mapping[str, Any], name: str, refs: list[ToolRef]) -> Tool:
    """Return the named tool. The model sees `shop.refund` as `refund`, unless another tool has that name too."""
    found, short = as_tool(_named(code, name, "tools"), name), name.rpartition(".")[2]
    shown = short if sum(ref.tool_name.rpartition(".")[2] == short for ref in refs) == 1 else name
    fits = shown.isascii() and len(shown) <= 64
    return replace(found, schema=replace(found.schema, name=provider_name(shown))) if fits else found


def _with_overrides(tool: Tool, ref: ToolRef) -> Tool:
    description = "\n\n".join(filter(None, (ref.description or tool.schema.description, ref.usage_note)))
    return replace(
        tool,
        schema=replace(tool.schema, description=description),
        effect=ref.effect or tool.effect,
        approval=tool.approval if ref.approval is None else ref.approval,
    )
