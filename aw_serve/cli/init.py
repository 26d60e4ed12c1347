"""`aw-serve init`."""

import json
import re
import shlex
from pathlib import Path

import click

from aw_serve.cli.schemas import SCHEMAS, schema_text
from aw_serve.queries.text import safe

_STARTER = Path(__file__).with_name("starter")
_COPIED = ("tools.py", "knowledge/refunds.md")


@click.command()
@click.argument("name", default="support")
@click.option("--packs", type=click.Path(file_okay=False, path_type=Path), default="packs", show_default=True)
def init(name: str, packs: Path) -> None:
    """Write a pack that works with no key: an agent called NAME, two tools, a document and a case."""
    if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", name, re.ASCII):
        raise click.BadParameter("use up to 64 letters, digits, dashes and underscores", param_hint="NAME")
    if (pack := packs / name).exists():
        raise click.ClickException(f"{safe(pack)} exists already; give another NAME")
    cases = (
        (_STARTER / "evals/refunds.yaml").read_text().replace("agent: support", f"agent: {json.dumps(name)}")
    )
    files = {f"{name}.yaml": (_STARTER / "support.yaml").read_text(), "evals/refunds.yaml": cases}
    files |= {path: (_STARTER / path).read_text() for path in _COPIED}
    files |= {f".schemas/{kind}.json": schema_text(kind) for kind in SCHEMAS}
    try:
        for path, text in files.items():
            (pack / path).parent.mkdir(parents=True, exist_ok=True)
            (pack / path).write_text(text)
            click.echo(safe(pack / path))
    except OSError as error:
        raise click.ClickException(f"{safe(error.filename)}: {error.strerror}") from None
    where = f"--packs {safe(shlex.quote(str(packs)))}"
    click.echo(f"\nRun its case:\n  aw-serve eval cases {where}")
    click.echo(f"Serve it, with a console:\n  aw-serve dev {where} --no-sample")
