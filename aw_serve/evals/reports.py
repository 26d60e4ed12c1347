"""An eval's results, for a terminal, as JSON, as JUnit's XML and as one HTML file."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar
from xml.etree import ElementTree

from jinja2 import Environment, PackageLoader, StrictUndefined

from aw_serve.evals.case_runner import Attempt
from aw_serve.evals.cases import FiledCase
from aw_serve.evals.figures import Rate, Used
from aw_serve.evals.verdicts import VERDICTS, Replayed
from aw_serve.queries.text import counted, safe

_GROUPS_IN_A_TERMINAL = 12
_DIFFERENT = ("changed", "failed")


@dataclass(frozen=True, slots=True)
class Test:
    """`kind` is `failure`, `error` or `skipped`, or empty for a pass."""

    group: str
    name: str
    kind: str = ""
    message: str = ""


@dataclass
class Report:
    partial: str | None
    spent: Used
    template: ClassVar[str]

    def html(self) -> str:
        templates = Environment(
            loader=PackageLoader("aw_serve.evals"),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            finalize=lambda value: value if hasattr(value, "__html__") else safe(value, lines=True),
        )
        templates.filters |= {"number": "{:,}".format, "money": _money, "counted": counted}
        return templates.get_template(self.template).render(report=self)

    def junit(self) -> bytes:
        tests = [
            *self._tests(),
            *([Test("eval", "it ran to its end", "error", self.partial)] if self.partial else ()),
        ]
        kinds = Counter(test.kind for test in tests)
        counts = {
            "tests": len(tests),
            "failures": kinds["failure"],
            "errors": kinds["error"],
            "skipped": kinds["skipped"],
        }
        root = ElementTree.Element("testsuites")
        suite = ElementTree.SubElement(
            root, "testsuite", {name: str(n) for name, n in counts.items()}, name="aw-serve eval"
        )
        for test in tests:
            case = ElementTree.SubElement(
                suite, "testcase", classname=_for_xml(test.group), name=_for_xml(test.name)
            )
            if test.kind:
                problem = ElementTree.SubElement(
                    case, test.kind, message=_for_xml(test.message.partition("\n")[0])
                )
                problem.text = _for_xml(test.message)
        return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))

    def _tests(self) -> Iterable[Test]:
        raise NotImplementedError

    def _last_lines(self) -> Iterator[str]:
        yield f"Used {self.spent.tokens_in + self.spent.tokens_out:,} tokens. Their cost is {_money(self.spent)}."
        if self.partial:
            yield f"This report is partial: {self.partial}."


@dataclass
class ReplayReport(Report):
    turns: list[Replayed]
    selected: int
    max_changed: float
    template = "replay.html"

    @cached_property
    def counts(self) -> dict[str, int]:
        return {verdict: sum(turn.verdict == verdict for turn in self.turns) for verdict in VERDICTS}

    @cached_property
    def tried(self) -> list[Replayed]:
        return [turn for turn in self.turns if turn.was_tried]

    @property
    def differing(self) -> Rate:
        return Rate(self.counts["changed"] + self.counts["failed"], len(self.tried))

    @property
    def baseline(self) -> Rate | None:
        verdicts = [turn.baseline for turn in self.turns if turn.baseline]
        return Rate(sum(verdict in _DIFFERENT for verdict in verdicts), len(verdicts)) if verdicts else None

    @property
    def judged(self) -> Counter[str]:
        return Counter(turn.judged["better"] for turn in self.turns if turn.judged)

    @property
    def passed(self) -> bool:
        return bool(self.tried) and not self.partial and self.differing.percent <= self.max_changed

    @cached_property
    def groups(self) -> list[tuple[str, list[Replayed]]]:
        """Like changes together: those to calls with effects first, and then the commonest."""
        found = defaultdict[tuple[int, str], list[Replayed]](list)
        for turn in sorted(self.turns, key=lambda turn: turn.run_id):
            if change := turn.difference:
                found[9 if turn.verdict == "strayed" else change.rank, change.title].append(turn)
        return [
            (key[1], turns)
            for key, turns in sorted(found.items(), key=lambda pair: (pair[0][0], -len(pair[1])))
        ]

    @property
    def skipped(self) -> dict[str, list[Replayed]]:
        reasons = Counter(turn.why or "" for turn in self.turns if not turn.was_tried)
        return {
            why: [turn for turn in self.turns if not turn.was_tried and turn.why == why] for why in reasons
        }

    @cached_property
    def finished(self) -> tuple[int, Used, Used]:
        """How many turns ended on both sides, and what each side used in those. The others would flatter the replay."""
        whole = [turn for turn in self.turns if turn.was.has_ended and turn.now.has_ended]
        return (
            len(whole),
            Used.sum(turn.was.used for turn in whole),
            Used.sum(turn.now.used for turn in whole),
        )

    def fields(self) -> dict[str, Any]:
        count, was, now = self.finished
        totals = {
            "selected": self.selected,
            **self.counts,
            "changed_or_failed": self.differing.fields(),
            "baseline": self.baseline and self.baseline.fields(),
            "judged_by_a_model": dict(self.judged) or None,
            "was": Used.sum(turn.was.used for turn in self.turns).fields(),
            "now": Used.sum(turn.now.used for turn in self.turns).fields(),
            "finished": {"turns": count, "was": was.fields(), "now": now.fields()},
            "spent": self.spent.fields(),
        }
        turns = [turn.fields() for turn in sorted(self.turns, key=lambda turn: turn.run_id)]
        return {
            "passed": self.passed,
            "partial": bool(self.partial),
            "stopped_because": self.partial,
            "totals": totals,
            "turns": turns,
        }

    def lines(self) -> Iterator[str]:
        for title, turns in self.groups[:_GROUPS_IN_A_TERMINAL]:
            yield f"{title}: {counted(len(turns), 'turn')}"
            yield f"  as in {turns[0].run_id}"
            yield from (f"  {line:.400}" for line in _difference(turns[0]))
        if more := self.groups[_GROUPS_IN_A_TERMINAL:]:
            yield f"And {counted(len(more), 'other kind')} of change: see --html."
        yield from (
            f"Skipped {counted(len(turns), 'turn')}, as in {turns[0].run_id}: {why}"
            for why, turns in self.skipped.items()
        )
        yield from [""] * bool(self.groups or self.skipped)
        yield (
            ", ".join(
                f"{count:,} {verdict}"
                for verdict, count in self.counts.items()
                if count or verdict in _DIFFERENT
            )
            + "."
        )
        yield (
            f"Changed or failed: {self.differing}. The limit is {self.max_changed:g}%."
            if self.tried
            else "No turn was replayed."
        )
        if reworded := sum(turn.verdict == "same" and turn.is_reworded for turn in self.turns):
            yield f"Of those that are the same, {reworded:,} used other words, which --html shows."
        if self.counts["strayed"]:
            yield "Nobody can tell what a turn that strayed would have done. Try --live-reads."
        if self.baseline:
            yield f"With its recorded settings: {self.baseline}."
        if judged := self.judged:
            yield (
                f"A model judged the new reply better in {judged['now']}, the old in {judged['was']},"
                f" and neither in {judged['neither']}."
                + f" It gave no verdict on {judged['unknown']}."
                * ("unknown" in judged)
            )
        count, was, now = self.finished
        if count:
            figures = [
                f"{was.tokens_in + was.tokens_out:,} \u2192 {now.tokens_in + now.tokens_out:,} tokens",
                *[f"{_money(was)} \u2192 {_money(now)}"] * bool(was.cost.usd or now.cost.usd),
                f"{was.seconds:.1f} \u2192 {now.seconds:.1f} s",
            ]
            yield f"Over the {counted(count, 'turn')} that ended on both sides: {', '.join(figures)}."
        yield from self._last_lines()

    def _tests(self) -> Iterator[Test]:
        """Changes that are within the limit don't fail."""
        is_over = self.differing.percent > self.max_changed
        for turn in self.turns:
            kind = (
                ""
                if turn.verdict == "same"
                else "failure"
                if turn.verdict in _DIFFERENT and is_over
                else "skipped"
            )
            title = turn.difference.title if turn.difference else turn.why
            yield Test(
                turn.agent, turn.run_id, kind, "\n".join([f"{turn.verdict}: {title}", *_difference(turn)])
            )
        if not (self.tried or self.partial):
            yield Test("eval", "it replayed a turn", "error", "No turn was replayed.")


def _difference(turn: Replayed) -> Iterator[str]:
    if change := turn.difference:
        yield from change.lines
        yield from [f"why: {turn.why}"] * bool(turn.why)


@dataclass
class CasesReport(Report):
    cases: list[FiledCase]
    attempts: list[Attempt]
    template = "cases.html"

    @cached_property
    def rows(self) -> list[tuple[FiledCase, Rate, list[Attempt]]]:
        """Each case, how often it passed, and its attempts, with those that failed first."""
        rows = []
        for filed in self.cases:
            own = sorted(
                (each for each in self.attempts if each.filed is filed), key=lambda each: not each.failures
            )
            rows.append((filed, Rate(sum(not each.failures for each in own), len(own)), own))
        return rows

    @property
    def counts(self) -> dict[str, int]:
        marks = Counter(mark_of(rate) for _, rate, _ in self.rows)
        return {mark: marks[mark] for mark in ("passed", "failed", "not_run")}

    @property
    def passed(self) -> bool:
        return not self.partial and self.counts["passed"] == len(self.cases)

    def fields(self) -> dict[str, Any]:
        cases = [
            {"name": filed.case.name, "agent": filed.case.agent, "file": str(filed.path), "line": filed.line}
            | {"verdict": mark_of(rate), "passed": rate.fields(), "failures": _failures(attempts)}
            for filed, rate, attempts in self.rows
        ]
        totals = self.counts | {"spent": self.spent.fields()}
        return {
            "passed": self.passed,
            "partial": bool(self.partial),
            "stopped_because": self.partial,
            "totals": totals,
            "cases": cases,
        }

    def lines(self) -> Iterator[str]:
        for filed, rate, attempts in self.rows:
            failures = _failures(attempts)
            mark = {"passed": "ok", "failed": "FAILED", "not_run": "not run"}[mark_of(rate)]
            yield f"{mark:<7} {filed.case.name}" + (f": passed {rate}" if rate.of > 1 else "")
            yield from (f"        {line:.400}" for line in ([filed.where, *failures] if failures else ()))
        yield ""
        yield (
            ", ".join(
                f"{count} {mark.replace('_', ' ')}"
                for mark, count in self.counts.items()
                if count or mark != "not_run"
            )
            + "."
        )
        yield from self._last_lines()

    def _tests(self) -> Iterator[Test]:
        for filed, rate, attempts in self.rows:
            kind = {"passed": "", "failed": "failure", "not_run": "skipped"}[mark_of(rate)]
            yield Test(
                filed.case.agent,
                filed.case.name,
                kind,
                "\n".join([*_failures(attempts), filed.where, f"passed {rate}"]),
            )


def mark_of(rate: Rate) -> str:
    return "not_run" if not rate.of else "passed" if rate.count == rate.of else "failed"


def _failures(attempts: list[Attempt]) -> list[str]:
    return [*dict.fromkeys(failure for attempt in attempts for failure in attempt.failures)]


def _money(used: Used) -> str:
    return used.cost.words("${:,.4f}") if used.tokens_in or used.tokens_out else "$0"


def _for_xml(text: str) -> str:
    """XML can't hold most control characters, even escaped."""
    return re.sub("[\ufffe\uffff]", "\ufffd", safe(text, lines=True))
