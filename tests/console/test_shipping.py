"""The API against its own description, and the console as it is installed."""

import asyncio
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.harness.console import token_of

ROOT = Path(__file__).parents[2]


async def test_schemathesis_finds_no_server_error_and_no_undescribed_answer(world, console):
    await world.start()
    run = (await console.turn("clerk")).json["output"]
    await console.turn("exporter")
    known = {"run_id": run["run_id"], "token": world.effects("export")[0]["token"]}
    (world.folder / "schemathesis.toml").write_text(
        "[parameters]\n" + "".join(f'"path.{name}" = "{value}"\n' for name, value in known.items())
    )
    process = await asyncio.create_subprocess_exec(
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{console.url}/openapi.json"),
        *(
            "--header",
            f"Authorization: Bearer {token_of('operator')}",
            "--exclude-path-regex",
            "status|events",
        ),
        *("--checks", "not_a_server_error,status_code_conformance,response_schema_conformance"),
        *("--phases", "fuzzing", "--max-examples", "15", "--generation-deterministic"),
        cwd=world.folder,
        stdout=subprocess.PIPE,
    )
    report = (await process.communicate())[0].decode()
    assert (process.returncode, "Tested: 26" in report) == (0, True), report


async def test_the_console_works_from_a_wheel(world, console, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site := tmp_path / "site")
    (site / "aw_serve" / "console" / "static" / "proof.txt").write_text("from the wheel")
    await console.start(PYTHONPATH=site)
    paths = (
        "/static/proof.txt",
        "/static/console.css",
        "/static/live.js",
        "/inbox",
        "/runs",
        "/overview",
        "/playground",
    )
    assert [(await console.get(path)).status for path in paths] == [200] * len(paths)


async def test_a_replica_does_not_import_the_console(world):
    replica = await world.start(PYTHONPROFILEIMPORTTIME=1)
    await world.ask("echo")
    imported = {line.rpartition("|")[2].strip() for line in replica.text.splitlines()}
    assert "aw_serve.replica" in imported
    assert not imported & {"aw_serve.console", "fastapi", "starlette", "uvicorn", "jinja2"}


async def test_the_console_does_not_start_with_no_users_or_no_redis(world, console):
    assert "AW_SERVE_CONSOLE_USERS: set it" in (await world.cli("console", console_users=""))[1]
    assert "GREENTIC_AW_REDIS_URL: set it" in (await world.cli("console", redis=""))[1]
    assert "AW_SERVE_CONSOLE: can't listen" in (await world.cli("console", console=console.url[7:]))[1]
    assert await console.process.terminate() == 0
