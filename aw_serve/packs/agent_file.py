"""Parses and validates an agent file. Each error says what to change."""

import difflib
import json
import unicodedata
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, Field, JsonValue, ValidationError, model_validator
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from aw_digits import read_float
from aw_runtime.core.arguments import all_types, mapped
from aw_runtime.core.spec import AgentSettings, AgentSpec, Effect, Llm, about_model
from aw_runtime.core.strict import Strict
from aw_serve.packs.fault import PackFault

MAX_BYTES = 2**20
TenantName = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,128}$")]
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_JSON_ADVICE = "; JSON has no comments, and no comma before a closing bracket"
_ONE_AGENT = "one agent as keys and values, such as `llm` and `system_prompt`"


class ToolRef(Strict):
    tool_name: str = ""
    """A tool in `tools.py`, where `web-search` finds `web_search`, or a tool of an MCP server. An entry may be just
    this."""
    agent: str | None = None
    """The id of another agent to call as a tool. No other key may be set with it."""
    extension_id: str = ""
    """`mcp:NAME` for a tool of that server. Anything else means `tools.py`."""
    description: str | None = None
    """Replaces the tool's description."""
    usage_note: str | None = None
    """Is added to the tool's description."""
    effect: Effect | None = None
    """Overrides the tool's own effect."""
    approval: bool | None = None
    """Overrides the tool's own approval rule."""
    errors: Literal["safe"] | None = None
    """`safe` says that an MCP write has done nothing when it reports an error."""
    input_schema: JsonValue = None
    """Accepted for Greentic's files, and ignored."""

    @model_validator(mode="after")
    def _names_tool_or_agent(self) -> Self:
        if self.agent is None and not self.tool_name:
            raise ValueError("add `tool_name`, or `agent` to ask another agent")
        if self.agent is not None and (others := self.model_fields_set - {"agent"}):
            raise ValueError(f"remove `{min(others)}`: an agent's settings are in its own file")
        return self

    @property
    def mcp_server(self) -> str | None:
        return self.extension_id.removeprefix("mcp:") if self.extension_id.startswith("mcp:") else None


class McpServerRef(Strict):
    command: Annotated[list[str], Field(min_length=1)] | None = None
    """The program and its arguments. It is run in the pack's folder."""
    url: Annotated[str, Field(pattern=r"^(https?://|\$\{)")] | None = None
    """In place of `command`: the address of a server that speaks streamable HTTP."""
    env: dict[str, str] = {}
    """Variables for `command`."""
    headers: dict[str, str] = {}
    """Headers for `url`."""

    @model_validator(mode="after")
    def _has_command_or_url(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either `command` or `url`")
        return self


class Rollout(Strict):
    to: str
    """An agent of the same pack, which has no rollout itself."""
    percent: Annotated[float, Field(ge=0, le=100)]
    """The share of new sessions that it gets. 0 takes every session back."""


def _by_name(ref: Any) -> Any:
    return {"tool_name": ref} if isinstance(ref, str) else ref


class AgentFile(AgentSettings):
    llm: Llm
    """The model."""
    tenants: Annotated[list[TenantName], Field(min_length=1)] = []
    """The tenants that may use the agent. Default: all. Agents may share an id if their tenants differ, and one
    that names the tenant wins."""
    tools: list[Annotated[ToolRef, BeforeValidator(_by_name)]] = []
    """The tools and sub-agents that the model may call."""
    mcp_servers: dict[str, McpServerRef] = {}
    """MCP servers, by name. `${NAME}` in any of their values is filled in from the environment."""
    middleware: list[str] = []
    """Names of objects with hooks in `tools.py`, which run in this order."""
    rollout: Rollout | None = None
    """Gives a share of new sessions to another agent."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for place, llm in enumerate(self.llm.chain):
            if llm.provider == "mock" and not llm.script:
                raise ValueError(about_model("llm.script: add the answers that the mock is to give", place))
        for ref in self.tools:
            if ref.errors and ref.mcp_server is None:
                raise ValueError(
                    f"tools: `errors` is for MCP tools; have {ref.tool_name} raise ToolError instead"
                )
        if self.knowledge and ((path := Path(self.knowledge.path)).is_absolute() or ".." in path.parts):
            raise ValueError("knowledge.path: name a subfolder of the pack, which may be a link to elsewhere")
        return self

    def spec(self) -> AgentSpec:
        settings = {name: getattr(self, name) for name in AgentSettings.model_fields}
        return AgentSpec(
            **settings, sub_agents=[ref.agent for ref in self.tools if ref.agent is not None] or None
        )


class _KeepsDigits(SafeConstructor):
    """Reads floats with their digits as written, so that 19.90 in a mock's script stays 19.90."""

    def construct_digits(self, node: Any) -> Any:
        with suppress(ValueError):
            return read_float(node.value)
        return self.construct_yaml_float(node)  # Such as .inf


_KeepsDigits.add_constructor("tag:yaml.org,2002:float", _KeepsDigits.construct_digits)


def parse(path: Path, content: bytes, wanted: str = _ONE_AGENT, *, as_yaml: bool = False) -> dict[str, Any]:
    if not isinstance(found := parse_any(path, content, as_yaml=as_yaml), dict):
        raise PackFault(f"{path}: write {wanted}")
    return found


def parse_any(path: Path, content: bytes, *, as_yaml: bool = False) -> Any:
    if len(content) > MAX_BYTES:
        raise PackFault(f"{path}: it is over 1 MiB; make it smaller")
    try:
        text = content.decode("utf-8-sig")
        if "\0" in text:
            raise UnicodeError
        if path.suffix.lower() == ".json" and not as_yaml:
            found = json.loads(text, object_pairs_hook=_without_duplicates, parse_float=read_float)
        else:
            reader = YAML(typ="safe", pure=True)
            reader.Constructor = _KeepsDigits
            found = reader.load(text)
    except UnicodeError:
        raise PackFault(f"{path}: it is not UTF-8; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise PackFault(
            f"{path}: line {error.lineno}: it is not valid JSON ({error.msg}){_JSON_ADVICE}"
        ) from None
    except MarkedYAMLError as error:
        problem = f"it is not valid YAML ({error.problem})"
        if isinstance(error, DuplicateKeyError):
            problem = f"{str(error.problem).partition(' with value')[0].removeprefix('found ')}; remove one"
        elif "'\\t'" in problem:
            problem = "YAML allows no tab here; use spaces"
        elif "\xa0" in text:
            problem += "; replace its no-break spaces with plain ones"
        raise PackFault(f"{path}: line {error.problem_mark.line + 1}: {problem}") from None
    except (YAMLError, ValueError, RecursionError) as error:
        raise PackFault(f"{path}: {str(error).splitlines()[0]}") from None
    if _too_large(found):
        raise PackFault(f"{path}: its aliases expand to over 1 MiB; make it smaller")
    return found


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f'duplicate key "{key}"; remove one')
        found[key] = value
    return found


def _too_large(document: Any) -> bool:
    left, unseen = MAX_BYTES, [document]
    while unseen and left >= 0:
        value = unseen.pop()
        left -= len(value) if isinstance(value, str | list | dict) else 0
        unseen += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return left < 0


def default_id(path: Path) -> str:
    """Return the file's stem in Unicode NFC, as callers type it. macOS may store accents decomposed."""
    return unicodedata.normalize("NFC", path.stem)


def agents_in(path: Path, found: dict[str, Any]) -> dict[str | None, Any]:
    """Return the file's agents by id. A file that holds a single agent gives it under the key None.

    A mapping of ids to agents may be at the top of the file, or under `agents`.
    """
    found = {key: value for key, value in found.items() if key != "$schema"}  # That is for editors.
    if path.stem.lower() == "pack" and "llm" not in found and found.keys() & {"agents", "pack_id"}:
        found = {"agents": found.get("agents") or {}}  # The rest of a manifest is for Greentic's other parts.
    if found.keys() == {"agents"} and not _is_an_agent(found["agents"]):
        agents = found["agents"]
    elif not _is_an_agent(found) and any(map(_is_an_agent, found.values())):
        agents = found
    else:
        return {None: found}
    if not isinstance(agents, dict):
        raise PackFault(f"{path}: agents: make it a mapping from each agent's id to the agent")
    for agent_id, agent in agents.items():
        if not isinstance(agent, dict):
            raise PackFault(f"{path}: {agent_id}: in a file that maps ids to agents, write {_ONE_AGENT}")
    return {str(agent_id): agent | {"agent_id": str(agent_id)} for agent_id, agent in agents.items()}


def _is_an_agent(value: Any) -> bool:
    return isinstance(value, dict) and (isinstance(value.get("system_prompt"), str) or _names_a_model(value))


def _names_a_model(agent: dict[str, Any]) -> bool:
    return isinstance(agent.get("llm"), dict) and "provider" in agent["llm"]


def validate(where: str, agent_id: str, found: dict[str, Any]) -> AgentFile:
    # A key with no value counts as absent, except `tenants`, where that would open the agent to every tenant.
    fields = {
        k: v for k, v in found.items() if v is not None or k not in AgentFile.model_fields or k == "tenants"
    }
    fields = {"agent_id": agent_id, **fields}
    with suppress(ValidationError):
        return AgentFile.model_validate(fields)
    try:
        return AgentFile.model_validate(mapped(fields, _schema(), _schema(), _coerce))
    except ValidationError as error:
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise PackFault(f"{where}: {explain(faults[0], AgentFile)}") from None


@cache
def _schema() -> dict[str, Any]:
    return AgentFile.model_json_schema()


def _coerce(value: Any, choices: list[dict[str, Any]]) -> Any:
    """Accept a choice in any letter case, and a quoted number or boolean where the setting takes no free text."""
    types = all_types(choices)
    if type(value) is float and value.is_integer() and "integer" in types:
        return int(value)  # Accepts 6.0, but not 1.000, which is a Number and may mean a thousand.
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    if any(word in form.get("enum", [form.get("const")]) for form in choices):
        return word
    if any(form.get("type") in ("string", None) and "enum" not in form for form in choices):
        return value
    if word in _BOOLEANS and types & {"boolean", "null"}:
        return _BOOLEANS[word]
    for kind, read in (("integer", int), ("number", float)):
        with suppress(ValueError):
            if kind in types:
                return read(word)
    return value


def explain(fault: ErrorDetails, root: type[BaseModel]) -> str:
    place = fault["loc"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
    if fault["type"] == "extra_forbidden":
        return f"{key}: unknown key; {_suggestion(root, str(place[-1]), place[:-1])}"
    if fault["type"] == "missing":
        return f"{key}: it is required; add it"
    problem = fault["msg"].removeprefix("Value error, ").replace("Input should be", "make it")
    if fault["type"] == "model_type":
        problem = f"make it a mapping, with keys such as {', '.join(_keys_at(root, place)[:2])}"
    elif fault["type"] == "float_type":
        problem += ", with no unit or comma"
    elif fault["type"] == "string_type" and place[0] == "handoffs" and isinstance(fault["input"], dict):
        problem = "write only the agent's id, as in `handoffs: [billing]`"
    elif fault["type"] == "string_type" and not isinstance(fault["input"], list | dict):
        problem = "make it a string, by putting it in quotes"
    return f"{key}: {problem}" if key else problem


def _suggestion(root: type[BaseModel], unknown: str, place: tuple[int | str, ...]) -> str:
    keys, name = _keys_at(root, place), unknown.lower()
    if root is AgentFile and not place and name.replace("_", "") in ("agents", "subagents"):
        return "to ask another agent, write `tools: [{agent: ITS_ID}]`"
    meant = difflib.get_close_matches(name, keys, 1, 0.75) or [key for key in keys if name in key.split("_")]
    meant = meant or [key for key in keys if "_" in key and name.startswith(key)]
    parts = (part for part in ("llm", "limits", "budgets") if part in root.model_fields)
    elsewhere = [f"{part}.{name}" for part in parts if name in _keys_at(root, (part,))]
    if meant or elsewhere:
        return f"did you mean `{'` or `'.join(meant[:1] or elsewhere)}`?"
    return f"remove it, or use one of: {', '.join(keys)}"


def _keys_at(model: type[BaseModel], place: tuple[int | str, ...]) -> list[str]:
    for part in place:
        kinds = (
            [model.model_fields[part].annotation]
            if isinstance(part, str) and part in model.model_fields
            else []
        )
        for kind in kinds:
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                model = kind
                break
            kinds += get_args(kind)
    return [*model.model_fields]
