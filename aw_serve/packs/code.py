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
from aw_runtime.engine.tools import MethodTool, Tool, as_tool, provider_name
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
            _as_referred(
                from_mcp[place] if place in from_mcp else _function(code, ref.tool_name, file.tools), ref
            )
            for place, ref in enumerate(file.tools)
            if ref.mcp_server is None or place in from_mcp
        ]
        return Toolkit.build(file, tools, [_named(code, name, "middleware") for name in file.middleware])
    except (TypeError, ValueError) as error:
        raise PackFault(f"{listing.path}: {error}") from None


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
    if key == "tools" and not nearest:
        advice += ', or for an MCP tool write {extension_id: "mcp:SERVER", tool_name: ...}'
    raise ValueError(f"{key}: `{name}` is not in the pack's tools.py; {advice}")


def _function(code: Mapping[str, Any], name: str, refs: list[ToolRef]) -> Tool:
    """The model knows `shop.refund` as `refund`, unless another tool has that name too."""
    found, short = as_tool(_named(code, name, "tools"), name), name.rpartition(".")[2]
    shown = short if sum(ref.tool_name.rpartition(".")[2] == short for ref in refs) == 1 else name
    fits = shown.isascii() and len(shown) <= 64
    return replace(found, schema=replace(found.schema, name=provider_name(shown))) if fits else found


def _as_referred(tool: Tool, ref: ToolRef) -> Tool:
    description = "\n\n".join(filter(None, (ref.description or tool.schema.description, ref.usage_note)))
    return replace(
        tool,
        schema=replace(tool.schema, description=description),
        effect=ref.effect or tool.effect,
        approval=tool.approval if ref.approval is None else ref.approval,
    )
