"""Imports a pack's `tools.py`, and finds in it what an agent file names. It blocks, so call it in a thread."""

import difflib
import inspect
import traceback
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from aw_runtime.engine.faults import scrub, text_of
from aw_runtime.engine.resources import Toolkit
from aw_runtime.engine.tools import Tool
from aw_runtime.engine.usercode import check_parameters
from aw_serve.packs.agent_file import ToolRef
from aw_serve.packs.fault import PackFault
from aw_serve.packs.folder import Listing
from aw_serve.packs.modules import PackModules


def import_tools(modules: PackModules) -> dict[str, Any]:
    """What `tools.py` defines."""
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


def build_toolkit(listing: Listing, code: Mapping[str, Any], from_mcp: Mapping[int, Tool]) -> Toolkit:
    """`from_mcp` has the MCP tools, by their place in the file's list. Those that it lacks are left out."""
    file = listing.file
    assert file
    try:
        tools = [
            _as_referred(from_mcp[place] if place in from_mcp else _function(code, ref.tool_name), ref)
            for place, ref in enumerate(file.tools)
            if ref.mcp_server is None or place in from_mcp
        ]
        return Toolkit.build(file, tools, [_named(code, name, "middleware") for name in file.middleware])
    except (TypeError, ValueError) as error:
        raise PackFault(f"{listing.path}: {error}") from None


def _named(code: Mapping[str, Any], name: str, key: str) -> Any:
    if name in code:
        return code[name]
    nearest = difflib.get_close_matches(name, [name for name in code if not name.startswith("_")], 1)
    advice = f"did you mean `{nearest[0]}`?" if nearest else "define it there"
    if key == "tools" and not nearest:
        advice += ', or for an MCP tool write {extension_id: "mcp:SERVER", tool_name: ...}'
    raise ValueError(f"{key}: `{name}` is not in the pack's tools.py; {advice}")


def _function(code: Mapping[str, Any], name: str) -> Tool:
    if not isinstance(found := _named(code, name, "tools"), Tool):
        raise TypeError(f"tools: `{name}` is not a tool; put @tool(effect=...) on it")
    return (
        replace(found, schema=replace(found.schema, name=name))
        if name.isascii() and len(name) <= 64
        else found
    )


def _as_referred(tool: Tool, ref: ToolRef) -> Tool:
    description = "\n\n".join(filter(None, (ref.description or tool.schema.description, ref.usage_note)))
    return replace(
        tool,
        schema=replace(tool.schema, description=description),
        effect=ref.effect or tool.effect,
        approval=tool.approval if ref.approval is None else ref.approval,
    )
