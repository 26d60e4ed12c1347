"""Who may do what, and the bounds on what anyone may send."""

import re
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from types import SimpleNamespace

import pytest

from aw_serve.console import cookies
from aw_serve.console.app import API, PAGES
from aw_serve.console.users_file import Users
from tests.harness.console import USERS, token_of
from tests.harness.waiting import until

CALLERS, READERS = {"caller", "operator"}, {"viewer", "approver", "operator"}
DECIDERS, OPERATORS, ALL = {"approver", "operator"}, {"operator"}, CALLERS | READERS
# By route: the roles that may use it, what they get, and what the operator of another tenant gets.
TABLE = {
    "POST /v1/turns": (CALLERS, 200, 403),
    "GET /v1/runs": (ALL, 200, 200),
    "GET /v1/runs/{run_id}": (ALL, 200, 404),
    "GET /v1/runs/{run_id}/prompts/{step}": (ALL, 200, 404),
    "GET /v1/sessions": (ALL, 422, 422),
    "GET /v1/conversation": (ALL, 200, 403),
    "GET /v1/conversation/events": (ALL, 200, 403),
    "GET /v1/runs/{run_id}/events": (ALL, 200, 404),
    "GET /v1/runs/{run_id}/attachments/{number}": (ALL, 404, 404),
    "POST /v1/ai-sdk/{agent}": (CALLERS, 200, 403),
    "GET /v1/ai-sdk/{agent}/{chat:path}": (ALL, 200, 403),
    "GET /v1/ai-sdk/{agent}/{chat:path}/stream": (ALL, 204, 403),
    "POST /v1/ag-ui/{agent}": (CALLERS, 200, 403),
    "POST /v1/chat/completions": (CALLERS, 200, 403),
    "GET /v1/models": (CALLERS, 200, 403),
    "GET /v1/export": (ALL, 200, 403),
    "POST /v1/runs/{run_id}/resume": (DECIDERS, 409, 404),
    "POST /v1/runs/{run_id}/cancel": (CALLERS, 409, 404),
    "POST /v1/runs/{run_id}/feedback": (CALLERS | DECIDERS, 422, 404),
    "GET /runs/{run_id}/case": (ALL, 200, 404),
    "GET /versions": (READERS, 200, 200),
    "GET /v1/history": (ALL, 200, 403),
    "POST /v1/forget": (CALLERS, 200, 403),
    "GET /v1/usage": (READERS, 200, 200),
    "GET /v1/status": (OPERATORS, 200, 200),
    "GET /v1/dead-letters": (OPERATORS, 200, 200),
    "POST /v1/dead-letters/{number}/retry": (OPERATORS, 200, 404),
    "GET /": (ALL, 303, 303),
    "GET /inbox": (READERS, 200, 200),
    "GET /inbox/{run_id}": (READERS, 200, 404),
    "POST /inbox/{run_id}": (DECIDERS, 409, 404),
    "GET /runs": (ALL, 200, 200),
    "GET /runs/{run_id}": (ALL, 200, 404),
    "POST /runs/{run_id}/cancel": (CALLERS, 409, 404),
    "GET /overview": (READERS, 200, 200),
    "POST /dead-letters/{number}/retry": (OPERATORS, 200, 404),
    "GET /dead-letters": (OPERATORS, 200, 200),
    "POST /dead-letters/{number}/dismiss": (OPERATORS, 404, 404),
    "GET /runs/{run_id}/prompts/{step}": (ALL, 200, 404),
    "GET /conversations": (ALL, 200, 200),
    "GET /conversations/waiting": (ALL, 200, 200),
    "GET /conversations/{name}": (ALL, 303, 404),
    "GET /conversation": (ALL, 200, 403),
    "GET /conversation/turns": (ALL, 200, 403),
    "POST /conversation/{kind}": (DECIDERS, 303, 403),
    "POST /v1/conversation/take-over": (DECIDERS, 200, 403),
    "POST /v1/conversation/say": (DECIDERS, 200, 403),
    "POST /v1/conversation/hand-back": (DECIDERS, (200, 409), 403),
    "GET /customer": (ALL, 200, 403),
    "POST /customer/erase": (CALLERS, 200, 403),
    "GET /playground": (CALLERS, 200, 403),
    "GET /playground/faults": (CALLERS, 200, 403),
}
MESSAGE = {"role": "user", "content": "hi"}
BODIES = {
    "turns": {"agent": "talk", "text": ""},
    "resume": {"park_id": "p", "approve": True},
    "talk": {"id": "c", "threadId": "c", "runId": "r", "messages": [MESSAGE | {"parts": [], "id": "m"}]},
    "completions": {"model": "talk", "messages": [MESSAGE]},
    "forget": {"session": "gone"},
    "feedback": {"score": 1},
    "say": {"text": "Hello."},
}

PAGE_QUERIES = {
    **{f"GET /{page}": {"tenant": "globex"} for page in ("inbox", "runs", "conversations")},
    **{
        f"GET /{page}": {}
        for page in ("conversations/waiting", "conversations/{name}", "dead-letters", "versions")
    },
    **{route: {} for route in TABLE if route.startswith("POST /dead-letters")},
    **{route: {"tenant": "globex", "user_id": "gone"} for route in TABLE if "/customer" in route},
}


def path_of(route, run_id, number):
    names = {"agent": "talk", "kind": "take_over", "name": run_id.partition("-")[0]}
    return route.replace("{chat:path}", "s").format(run_id=run_id, step=1, number=number, **names)


async def signed_in(console, user):
    """The headers of a page's script."""
    answer = await console.request("POST", "/sign-in", None, data={"token": token_of(user)})
    cookie = {"Cookie": answer.headers["Set-Cookie"].partition(";")[0]}
    page = await console.request("GET", "/nowhere", None, headers=cookie)
    return cookie | {"X-CSRF-Token": re.search(r'"csrf-token" content="(\w+)"', page.text)[1]}


def test_the_access_table_has_every_route():
    routers = [*API, *PAGES]
    routes = {
        f"{method} {route.path}" for router in routers for route in router.routes for method in route.methods
    }
    assert {route for route in routes if "/sign-" not in route} == set(TABLE)


@pytest.mark.parametrize("by", ["token", "cookie"])
async def test_every_route_checks_the_users_role_and_tenant(world, console, by):
    await world.start()
    run_id = (await console.turn("talk", "PRIVATE", session="s", tenant="globex")).json["output"]["run_id"]
    await console.turn("clerk", "PRIVATE", tenant="globex")
    for _ in range(2):
        await world.send("talk", "PRIVATE", tenant="globex", fields={"deadline_ms": 0})
    await console.runs(2)
    await world.drained()
    headers = {user: await signed_in(console, user) for user in USERS} if by == "cookie" else {}
    described = (await console.get("/openapi.json")).json["paths"]
    for route, (roles, allowed, foreign) in TABLE.items():
        query = {"tenant": "globex", "session": "s", "health": "1"}
        if operations := described.get(route.split()[1].replace(":path", "")):
            taken = {each["name"] for one in operations.values() for each in one.get("parameters", ())}
            query = {name: value for name, value in query.items() if name in taken}
        elif "/conversation" in route or "/customer" in route or route in PAGE_QUERIES:
            query = PAGE_QUERIES.get(route, {"tenant": "globex", "session": "s"})
        method, path = path_of(route, run_id, 1 + ("/v1/" in route)).split()
        options = {"params": query, "json": BODIES.get(path.split("/")[-1])}
        wanted = {None: 401 if path.startswith("/v1/") else 303, "acme": foreign}
        wanted |= {role: allowed if role in roles else 403 for role in sorted(ALL, key=roles.__contains__)}
        for user, status in wanted.items():
            answer = await console.request(
                method, path, None if headers else user, headers=headers.get(user, {}), **options
            )
            assert answer.status in (status if isinstance(status, tuple) else [status]), (route, user)
            assert "default-src 'none'" in answer.headers["Content-Security-Policy"]
            if user not in roles:
                shown = re.sub(r'(value|href)="[^"]*"', "", answer.text) if answer.status == 200 else ""
                assert not re.search(f"PRIVATE|globex|{run_id}", shown), (route, user)


async def test_a_change_by_cookie_needs_its_own_csrf_token(console):
    own, other = await signed_in(console, "operator"), await signed_in(console, "operator")
    for path in (path_of(route, "r", 1)[5:] for route in TABLE if route.startswith("POST")):
        for headers in (
            {"Cookie": own["Cookie"]},
            own | {"X-CSRF-Token": other["X-CSRF-Token"]},
            own | {"X-CSRF-Token": "é"},
        ):
            refused = await console.request("POST", path, None, headers=headers)
            assert (path, refused.status, "CSRF" in refused.text) == (path, 403, True)
    elsewhere = {"data": {"token": token_of("viewer")}, "headers": {"Sec-Fetch-Site": "cross-site"}}
    for path in ("/sign-in", "/sign-out"):
        assert (await console.request("POST", path, None, **elsewhere)).status == 403


async def test_signing_in_sets_a_safe_cookie_and_redirects_only_within_the_console(console):
    async def attempt(token, then="/", **headers):
        return await console.request(
            "POST", "/sign-in", None, data={"token": token, "next": then}, headers=headers
        )

    cookie = (await attempt(f" {token_of('viewer')}\n", **{"X-Forwarded-Proto": "https"})).headers[
        "Set-Cookie"
    ]
    assert {"HttpOnly", "SameSite=lax", "Secure"} <= set(cookie.split("; "))
    assert token_of("viewer").encode() not in urlsafe_b64decode(re.split("[.;]", cookie)[1].strip('"'))
    for then, goes in {
        "/inbox/a?b=c": "/inbox/a?b=c",
        "//example.com": "/",
        "/\\example.com": "/",
        "https://example.com": "/",
    }.items():
        assert (await attempt(token_of("viewer"), then)).headers["Location"] == goes
    linked = await console.get("/sign-in", None, token=token_of("viewer"))
    assert (linked.status, "Set-Cookie" in linked.headers) == (200, False)

    assert [(await attempt(f"awc_secret_{number}")).status for number in range(12)] == [401] * 10 + [429] * 2
    assert (await attempt(token_of("viewer"))).status == 303
    assert [(await console.get("/v1/runs", "nobody")).status for _ in range(101)][-2:] == [401, 429]
    assert "awc_" not in console.process.text


def test_a_cookie_ends_with_its_time_or_its_token(monkeypatch):
    from aw_serve.console.users import User, hash_of

    users, cookie = Users(None, [ann := User("ann", "viewer", hash_of("one"))]), cookies.make_cookie("one")
    hint, encrypted = cookie.split(".")
    raw = urlsafe_b64decode(encrypted)
    postdated = raw[:1] + (int.from_bytes(raw[1:9]) + 1).to_bytes(8) + raw[9:]
    forged_from_the_users_file = cookies._fernet(ann.token_sha256).encrypt(ann.token_sha256.encode())
    assert cookies.read_cookie(cookie, users) == ann
    for wrong in (
        "",
        "a.b.c.d",
        f"{hint}.",
        f"{hint}.é",
        f"{hint}.{urlsafe_b64encode(postdated).decode()}",
        f"{hint}.{forged_from_the_users_file.decode()}",
        cookie[:-4],
        cookies.make_cookie("two"),
    ):
        assert cookies.read_cookie(wrong, users) is None
    later = time.time() + cookies.LIFE_SECONDS + 1
    monkeypatch.setattr(cookies, "time", SimpleNamespace(time=lambda: later))
    assert cookies.read_cookie(cookie, users) is None


async def test_bodies_are_bounded_and_must_be_plain_json(console):
    async def endless():
        for _ in range(20):
            yield b" " * 2**16

    for path, user, data in [
        ("/v1/waits/t", None, b" " * (2**20 + 1)),
        ("/v1/forget", "caller", endless()),
        ("/sign-in", None, b"a" * 5000),
    ]:
        assert (await console.request("POST", path, user, data=data)).status == 413
    for body in (b"{", b'{"agent": NaN}', b'{"agent": "\\ud800"}', b"\xff", b"[" * 5000):
        refused = await console.request("POST", "/v1/turns", data=body)
        assert (refused.status, refused.code) == (400, "invalid_request")
    assert "give `text`" in (await console.post("/v1/turns", {"agent": "talk"})).text
    assert "message: Extra inputs" in (await console.turn("talk", message="hi")).json["error"]["message"]


async def test_users_are_added_replaced_and_removed_while_the_console_runs(world, console):
    async def status(token):
        return (
            await console.request("GET", "/v1/runs", None, headers={"Authorization": f"Bearer {token}"})
        ).status

    console.users_file.write_bytes(b"\xef\xbb\xbf# Our approvers\r\n")
    add = ("console", "add-user", "Zoë O'Neil", "--role", "approver", "--tenant", "acme")
    code, printed = await world.cli(*add)
    assert (code, bool(re.fullmatch(r"awc_\w{64}\n", printed)), await status(first := printed.strip())) == (
        0,
        True,
        200,
    )
    assert (first in (text := console.users_file.read_text()), "# Our approvers" in text) == (False, True)
    assert "--replace" in (await world.cli(*add))[1]
    second = (await world.cli(*add[:-2], "--replace"))[1].strip()
    assert [user.tenants for user in Users(console.users_file).by_hash.values()] == [("acme",)]
    assert [await status(token) for token in (second, first, token_of("operator"))] == [200, 401, 401]

    console.users_file.write_text(f"users: {{ann: {{role: viewer, token_sha256: {second}}}}}")
    await until(lambda: console.process.logged("the users file was refused, so the last good one stays"))
    assert (await status(second), second in console.process.text) == (200, False)
    console.users_file.write_text("")
    await until(lambda: console.process.logged("read the users file", users=0))
    assert await status(second) == 401


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (None, "there is no file"),
        ("users: {ann: {role: admin, token_sha256: HASH}}", "users.ann.role: should be 'caller'"),
        ("users: {ann: {role: viewer, tenants: [], token_sha256: HASH}}", "leave the key out, for all"),
        ("users: {ann: {role: viewer, tenants: , token_sha256: HASH}}", "leave the key out, for all"),
        ("users: {ann: {role: viewer, tenant: acme, token_sha256: HASH}}", "users.ann.tenant: unknown key"),
        ("users: {ann: &a {role: viewer, token_sha256: HASH}, bob: *a}", "ann and bob have the same token"),
    ],
)
def test_the_console_does_not_start_with_a_bad_users_file(tmp_path, text, fault):
    if text:
        (tmp_path / "users").write_text(text.replace("HASH", "a" * 64))
    with pytest.raises(ValueError, match=f"AW_SERVE_CONSOLE_USERS: .*{fault}"):
        Users(tmp_path / "users")
