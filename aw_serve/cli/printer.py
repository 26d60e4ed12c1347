"""Shows a turn's events and its response to a person."""

import shlex
import sys
from collections.abc import Callable

import click

from aw_bridge import LiveEvent, Response
from aw_bridge.protocol.responses import ApprovalRule, Call, Park
from aw_serve.cli.terminal import compact, print_json
from aw_serve.queries.text import safe, who_approves


class Printer:
    """Prints a reply as it streams. Only the model's text goes to standard output."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._streamed = ""
        self._tool_failed = False

    @property
    def on_event(self) -> Callable[[LiveEvent], None] | None:
        return None if self._as_json else self._event

    def _event(self, event: LiveEvent) -> None:
        if event.type == "model.delta":
            self._streamed += event.text
            click.echo(safe(event.text, lines=True), nl=False)
            return
        failed = getattr(event, "ok", None) is False
        if failed or event.type in ("model.started", "tool.started"):
            self._end_line()
            if event.name:
                self._tool_failed |= failed
                whose = f"{safe(event.agent)}: " if event.parent_call_id else ""
                click.secho(f"[{whose}{safe(event.name)}{' failed' * failed}]", dim=not failed, err=True)

    def finish(self, response: Response) -> None:
        if self._as_json:
            return print_json(response.model_dump(exclude_unset=True), indent=None)
        shown = self._end_line()
        if response.reply and response.reply != shown:
            click.echo(safe(response.reply, lines=True))
        if response.output and response.output.reply_truncated:
            click.secho("The reply was cut off by the token limit.", fg="yellow", err=True)
        if response.output and (sources := dict.fromkeys(found.source for found in response.output.sources)):
            click.secho(f"Sources: {safe(', '.join(sources))}", dim=True, err=True)
        if response.output and response.output.terminated_by == "conversation_ended":
            click.secho("The agent has ended the conversation.", dim=True, err=True)
        if response.output and response.output.terminated_by == "with_human":
            click.secho("A person has the conversation.", dim=True, err=True)
        if response.output and response.output.cancelled_run:
            click.secho("The request that was waiting has been cancelled.", fg="yellow", err=True)
        if response.error:
            denial = response.output and response.output.guardrail
            why = f"by {denial.cap_id}, {denial.direction}" if denial else response.error.message
            why += f" (the provider: {response.error.cause})" if response.error.cause else ""
            click.secho(f"{safe(response.error.code)}: {safe(why)}", fg="red", err=True)
        return None

    def finish_and_exit(self, response: Response) -> None:
        """Print the response and, if the run parked, how to resume it. Then exit."""
        self.finish(response)
        run_id = response.output and response.output.run_id
        if run_id and (self._tool_failed or not response.ok) and not self._as_json:
            park = response.parked
            advice = describe_park(park) if park else []
            if self._tool_failed or not park or park.call:
                advice.append(f"See: aw-serve runs show {safe(run_id)}")
            advice += resume_advice(run_id, park) if park and not is_waiting(response) else []
            click.echo("\n".join(advice), err=True)
        sys.exit(0 if response.ok else 1)

    def _end_line(self) -> str:
        shown, self._streamed = self._streamed, ""
        if shown:
            click.echo()
        return shown


def is_waiting(response: Response) -> bool:
    """Whether the run waits for a call's result, and not for a person."""
    return bool(response.error and response.error.code == "waiting")


def describe_park(park: Park) -> list[str]:
    whose = f" (of {safe(park.agent)})" if park.agent else ""
    if park.budget:
        return [f"  {safe(park.budget)}{whose}: {park.observed} used, and the limit is {park.limit}"]
    lines = [_call_line(call, whose) for call in ([park.call] if park.call else park.calls)]
    lines += [f"  {safe(call.call_id)} needs {_who(call.approval)}" for call in park.calls if call.approval]
    lines += [f"  Approved so far by {safe(', '.join(park.approved_by))}"] if park.approved_by else []
    lines += [f"  {safe(park.check)}"] if park.check else []
    if park.also:
        lines += ["  Also planned, and stopped by any denial:", *map(_call_line, park.also)]
    return lines


def _who(rule: ApprovalRule) -> str:
    return safe(who_approves(rule.groups, rule.count, rule.by))


def _call_line(call: Call, whose: str = "") -> str:
    return f"  {safe(call.call_id)}{whose}: {safe(call.name)}({compact(call.args)}) {safe(call.warning or '')}".rstrip()


def resume_advice(run_id: str, park: Park) -> list[str]:
    if park.budget:
        choices = {"To allow as much again": f"--extend {park.budget}={park.limit}"}
    elif park.call:
        choices = {"If it happened": "--result '\"done\"'", "If it didn't, and no longer can": "--retry"}
    else:
        choices = {"To approve": "--approve", "To deny": "--deny"}
        choices["To approve with a change"] = "--approve --edit ARGUMENT=VALUE"
    command = f"aw-serve runs resume {shlex.quote(run_id)} --park {shlex.quote(park.id)}"
    if groups := next(
        (call.approval.groups for call in park.calls if call.approval and call.approval.groups), None
    ):
        command += f" --group {shlex.quote(groups[0])}"
    return [safe(line) for case, flag in choices.items() for line in (f"{case}:", f"  {command} {flag}")]
