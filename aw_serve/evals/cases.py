"""Reads the case files in a pack's `evals` folder. Each fault names its line."""

import difflib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator
from ruamel.yaml import YAML, MappingNode, SequenceNode
from ruamel.yaml.error import YAMLError

from aw_runtime.core.events import CheckedCall
from aw_runtime.core.result import CODES
from aw_runtime.core.strict import Strict
from aw_runtime.core.values import salvage
from aw_serve.evals.arguments import as_number
from aw_serve.packs.agent_file import MAX_BYTES, TenantName, explain, parse_any
from aw_serve.packs.fault import PackFault
from aw_serve.packs.folder import AGENT_SUFFIXES, CASES
from aw_serve.packs.listing import PackFiles

Place = tuple[int | str, ...]
OUTCOMES = (
    *(code for code in CODES if code not in ("cancelled", "park_expired")),
    "with_human",
    "conversation_ended",
)


def _can_fail(value: Any) -> Any:
    if not (value.strip() if isinstance(value, str) else value):
        raise ValueError("it is empty, so it can't fail; fill it in, or remove it")
    return value


def _is_an_outcome(name: str) -> str:
    if name not in OUTCOMES:
        raise ValueError(f"make it one of {', '.join(OUTCOMES)}")
    return name


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _by_name(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


def _as_written(value: Any) -> Any:
    """YAML reads 120 as a number, where a reply has text."""
    return str(value) if type(value) is int else value


Json = Annotated[Any, AfterValidator(salvage)]
Text = Annotated[str, BeforeValidator(_as_written), AfterValidator(_can_fail)]
Texts = Annotated[list[Text], BeforeValidator(_as_list), AfterValidator(_can_fail)]


class Call(Strict):
    name: str
    """The tool."""
    args: dict[str, Json] = {}
    """The call must have at least these arguments."""

    def matches(self, name: str, args: Any) -> bool:
        return name == self.name and _has(args, self.args)


def _has(found: Any, wanted: Any) -> bool:
    """An object may have more keys than are wanted, at any depth."""
    if isinstance(wanted, dict):
        return isinstance(found, dict) and all(
            key in found and _has(found[key], wanted[key]) for key in wanted
        )
    if isinstance(wanted, list):
        return isinstance(found, list) and len(found) == len(wanted) and all(map(_has, found, wanted))
    if isinstance(wanted, str) and isinstance(found, int | float):
        wanted = as_number(wanted)
    return bool(found == wanted) and isinstance(found, bool) == isinstance(wanted, bool)


class Answer(Call):
    result: Json = None
    """What the call gives."""
    error: str | None = None
    """In place of `result`: the error that it gives."""


class Approvers(Strict):
    groups: list[str] = []
    count: int = 1
    by: Literal["staff", "customer"] = "staff"


class ExpectedCall(Call):
    approval: bool | Approvers | None = None
    """Whether the call needs approval, or whose: `groups`, `count` and `by`, as in an `Approval`."""

    def is_met_by(self, checked: CheckedCall, args: Any) -> bool:
        has_approvers = self.approval in (None, checked.needs_approval, approvers_of(checked))
        return has_approvers and not checked.error and self.matches(checked.call.name, args)


def approvers_of(checked: CheckedCall) -> Approvers | bool:
    rule = checked.approval
    return Approvers(groups=[*rule.groups], count=rule.count, by=rule.by) if rule else checked.needs_approval


class Expect(Strict):
    calls: Annotated[list[Annotated[ExpectedCall, BeforeValidator(_by_name)]], AfterValidator(_can_fail)] = []
    """Calls that the model asks for, or that an approval lets run, in this order. Each is a tool's name, or has `name`,
    `args` and `approval`. A call that is rejected, as for its arguments, doesn't count."""
    never: Texts = []
    """Tools that aren't called."""
    outcome: Annotated[str, AfterValidator(_is_an_outcome)] = ""
    """`ok`, an error's code such as `approval_required`, `with_human` or `conversation_ended`."""
    reply_has: Texts = []
    """Texts that the reply has, in any letter case."""
    reply_lacks: Texts = []
    """Texts that the reply doesn't have."""
    judge: Text = ""
    """A claim about the reply, which a model judges: the agent's own, unless you give `--judge`."""

    @model_validator(mode="after")
    def _expects_something(self) -> Self:
        _can_fail(self.model_fields_set)
        return self


class Turn(Strict):
    user: Annotated[str, BeforeValidator(_as_written)] | None = None
    """The user's message."""
    approve: bool | None = None
    """In place of `user`: the decision of all the people whom the waiting calls need."""
    edit: dict[str, dict[str, Json]] = {}
    """With `approve: true`: the arguments to change, by tool."""
    reason: str | None = None
    """With `approve`: why."""
    results: dict[str, Json] = {}
    """What each tool gives in this turn. A call with no result fails the case. The built-in tools, handoffs and
    sub-agents need none. A result answers one call with an effect, or as many as `calls` lists."""
    results_for: list[Answer] = []
    """For calls that need different answers: each has `name`, `args`, and `result` or `error`."""
    expect: Expect = Field(default_factory=Expect.model_construct)
    """What must happen. With no `outcome`, a turn that fails also fails the case."""

    @model_validator(mode="after")
    def _is_a_message_or_a_decision(self) -> Self:
        if (self.user is None) == (self.approve is None):
            raise ValueError("give either `user`, or `approve: true` or `false`")
        if (self.edit and not self.approve) or (self.reason and self.approve is None):
            raise ValueError("`edit` goes with `approve: true`, and `reason` with `approve`")
        return self


class Exchange(Strict):
    user: str
    reply: str


class Case(Strict):
    name: Text
    """What the reports call the case."""
    agent: str
    """An agent of this pack."""
    tenant: TenantName = "default"
    """As in a request."""
    input: dict[str, Json] = {}
    """As in a request."""
    history: list[Exchange] = []
    """Earlier turns, each with `user` and `reply`. A saved case has these, but not their tool calls."""
    facts: list[str] = []
    """What the agent remembers of the user."""
    recorded: bool = False
    """The results are a run's, and so have passed the `after_tool` hooks already."""
    turns: Annotated[list[Turn], Field(min_length=1)]
    """The messages and decisions, in order."""

    @model_validator(mode="after")
    def _can_pass_and_fail(self) -> Self:
        if self.turns[0].user is None:
            raise ValueError("its first turn must be the user's")
        if not any("expect" in turn.model_fields_set for turn in self.turns):
            raise ValueError("no turn has `expect`, so it can't fail")
        return self

    def tools_named(self) -> Iterator[tuple[Place, str]]:
        for number, turn in enumerate(self.turns):
            at: Place = "turns", number
            yield from (
                ((*at, key, name), name) for key in ("results", "edit") for name in getattr(turn, key)
            )
            yield from (((*at, "results_for", n), each.name) for n, each in enumerate(turn.results_for))
            yield from (((*at, "expect", "calls", n), each.name) for n, each in enumerate(turn.expect.calls))
            yield from (((*at, "expect", "never", n), name) for n, name in enumerate(turn.expect.never))


@dataclass(frozen=True, slots=True)
class FiledCase:
    case: Case
    pack: PackFiles
    path: Path
    number: int
    line: int

    @property
    def where(self) -> str:
        return f"{self.path}: line {self.line}"

    def unknown_names(self, tools: Collection[str] | None) -> list[str]:
        """`tools` are those of the case's agent and its team. None if there is no such agent."""
        if tools is None:
            agents = ", ".join(listing.agent_id for listing in self.pack.listings)
            return [
                self._fault(
                    ("agent",),
                    f"the tenant {self.case.tenant} has no agent `{self.case.agent}` in this pack, which has {agents}",
                )
            ]
        return [
            self._fault(place, f"{self.case.agent} has no tool `{name}`; {_advice(name, tools)}")
            for place, name in self.case.tools_named()
            if name not in tools
        ]

    def _fault(self, place: Place, words: str) -> str:
        return f"{self.path}: line {_line_finder(self.path.read_bytes())((self.number, *place))}: {words}"


def _advice(name: str, tools: Collection[str]) -> str:
    nearest = difflib.get_close_matches(name, tools, 1)
    return f"did you mean `{nearest[0]}`?" if nearest else f"it has {', '.join(sorted(tools)) or 'none'}"


def read_cases(pack: PackFiles) -> tuple[list[FiledCase], list[str]]:
    """The pack's cases, and the faults of those that can't be read."""
    cases, faults, folder = list[FiledCase](), list[str](), pack.folder / CASES
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        try:
            if path.suffix.lower() in AGENT_SUFFIXES and not is_hidden:
                cases += _cases_in(pack, path, faults)
        except (PackFault, OSError) as error:
            faults.append(f"{path}: {error.strerror}" if isinstance(error, OSError) else str(error))
    return cases, faults


def _cases_in(pack: PackFiles, path: Path, faults: list[str]) -> Iterator[FiledCase]:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if not isinstance(found := parse_any(path, content), list) or not found:
        raise PackFault(f"{path}: line 1: write a list of cases, as in `- name: ...`")
    line_of = _line_finder(content)
    for number, each in enumerate(found):
        try:
            yield FiledCase(Case.model_validate(each), pack, path, number, line_of((number,)))
        except ValidationError as error:
            fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
            faults.append(f"{path}: line {line_of((number, *fault['loc']))}: {explain(fault, Case)}")


def _line_finder(content: bytes) -> Callable[[Place], int]:
    try:
        root = YAML(typ="safe", pure=True).compose(content.decode("utf-8-sig").expandtabs())
    except YAMLError:  # JSON that YAML can't read
        return lambda _: 1

    def line_of(place: Place) -> int:
        node, line = root, root.start_mark.line
        for part in place:
            if isinstance(node, SequenceNode) and isinstance(part, int) and part < len(node.value):
                key = node = node.value[part]
            elif isinstance(node, MappingNode) and (
                pair := next((p for p in node.value if p[0].value == part), None)
            ):
                key, node = pair
            else:
                break
            line = key.start_mark.line
        return int(line) + 1

    return line_of
