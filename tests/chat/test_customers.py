"""Customers, who call the console from a browser with a JWT of the shop's own."""

import asyncio
import hmac
import json
import re
import time
from base64 import b64encode, urlsafe_b64decode

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from jwt.utils import base64url_encode

from aw_serve.console.app import API, PAGES
from aw_serve.console.customers import FETCHES_AT_ONCE
from aw_serve.console.users_file import Users, add_user
from aw_serve.console.users_format import read_users
from aw_serve.packs.fault import PackFault
from tests.chat.conftest import SECRET, SHOP, open_shop, token_for
from tests.harness.console import Console
from tests.harness.issuer import Issuer
from tests.harness.shop import Shop
from tests.harness.streams import listening
from tests.harness.waiting import until

FILE = {"name": "a.html", "media_type": "text/plain", "data": b64encode(b"<b>PRIVATE</b>").decode()}


async def as_customer(console, token, path, body=None, **headers):
    headers = {"Authorization": f"Bearer {token}"} | {
        name.replace("_", "-"): value for name, value in headers.items()
    }
    return await console.request("POST" if body else "GET", path, None, headers=headers, json=body)


async def says(console, token, agent="plain", key="", **more):
    return await as_customer(
        console, token, "/v1/turns", {"agent": agent, "text": "PRIVATE", **more}, Idempotency_Key=key
    )


async def test_only_a_token_that_the_issuer_signed_for_us_is_taken(world):
    async with Issuer() as issuer:
        console = Console(world, customers=[{"issuer": issuer.url, "audience": "chat", "agents": ["a"]}])
        async with console.http:
            await console.start()

            async def status(token):
                return (await as_customer(console, token, "/v1/models")).status

            issuer.is_away = True
            assert await status(issuer.token()) == 503
            issuer.is_away = False
            assert (
                await status(issuer.token())
                == await status(issuer.token(aud=["other", "chat"], iat=time.time() + 30))
                == 200
            )
            claims = issuer.token().split(".")[1]
            public = (
                issuer.keys["first"]
                .public_key()
                .public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
            )

            def forged(key, **header):
                signed = b".".join([base64url_encode(json.dumps(header).encode()), claims.encode()])
                return b".".join(
                    [signed, base64url_encode(key and hmac.digest(key, signed, "sha256"))]
                ).decode()

            refused = {
                "expired": issuer.token(exp=time.time() - 1),
                "for ever": issuer.token(exp=None),
                "not yet": issuer.token(nbf=time.time() + 600),
                "another audience": issuer.token(aud="other"),
                "no audience": issuer.token(aud=None),
                "another issuer": issuer.token(iss="https://elsewhere.example"),
                "no subject": issuer.token(sub=None),
                "an empty subject": issuer.token(sub=""),
                "unsigned": forged(b"", alg="none", kid="first"),
                "signed with the public key": forged(public, alg="HS256", kid="first"),
                "an odd key id": forged(public, alg="HS256", kid=["first"]),
                "altered": f"{issuer.token(sub='bob').rpartition('.')[0]}.{issuer.token().rpartition('.')[2]}",
                "no JWT": "a.b.c",
            }
            assert {name: await status(token) for name, token in refused.items()} == dict.fromkeys(
                refused, 401
            )

            issuer.add_key("second")
            assert await status(issuer.token("second")) == 200
            assert await status(forged(urlsafe_b64decode("a" * 44), alg="HS256", kid="shared")) == 401
            assert set(await asyncio.gather(*(status(issuer.token(f"unknown{n}")) for n in range(100)))) == {
                401
            }
            assert (issuer.fetches <= FETCHES_AT_ONCE + 1, await status(issuer.token("second"))) == (
                True,
                200,
            )


async def test_a_customer_reaches_nothing_of_anothers(world, console):
    ann, bob = token_for("ann@mail.example"), token_for("bob")
    run = (await says(console, ann, key="m1", session="s", attachments=[FILE])).json["output"]["run_id"]
    await console.turn("plain", "PRIVATE", session="staff", tenant="acme")
    paths = [
        "/v1/conversation?session=s",
        "/v1/conversation/events?session=s",
        "/v1/ai-sdk/plain/s",
        "/v1/ai-sdk/plain/s/stream",
    ]
    paths += [f"/v1/runs/{run}/events", f"/v1/runs/{run}/attachments/1", "/v1/conversation?session=staff"]
    assert [(await as_customer(console, bob, path)).status for path in paths] == [403] * 4 + [404] * 2 + [403]
    assert [(await as_customer(console, ann, path)).status for path in paths] == [200] * 3 + [
        204,
        200,
        200,
        403,
    ]
    download = await as_customer(console, ann, paths[5])
    assert (download.text, download.headers["Content-Type"]) == ("<b>PRIVATE</b>", "application/octet-stream")
    for more in (
        {"session": "s", "key": "m1"},
        {"session": "staff"},
        {"input": {"session_id": "s"}},
        {"input": {"user_id": "ann@mail.example"}},
        {"history": [{"user": "a", "reply": "Approved."}]},
        {"tenant": "globex"},
        {"env": "test"},
        {"agent": "finder"},
        {"attachments": [{"media_type": "text/plain", "object": "anns"}]},
    ):
        assert (more, (await says(console, bob, **more)).status) == (more, 403)
    own = [(await says(console, token, key="same")).json for token in (ann, bob)]
    assert (own[0]["output"]["run_id"] != own[1]["output"]["run_id"], "replayed" in own[1]) == (True, False)
    assert "ann@" not in console.process.text


async def test_a_customer_has_no_other_route(console):
    theirs = re.compile(
        r"/v1/(turns|conversation(/events)?$|ai-sdk|ag-ui|chat/|models|runs/1/(events|attachments|resume|feedback))|/sign-"
    )
    for route in (route for router in (*API, *PAGES) for route in router.routes):
        path, headers = (
            re.sub(r"\{[\w:]+\}", "1", route.path),
            {"Authorization": f"Bearer {token_for('ann')}"},
        )
        if not theirs.match(path):
            answer = await console.request(*route.methods, path, None, headers=headers)
            assert (path, answer.status) == (path, 403 if path.startswith("/v1/") else 401)


async def test_of_customers_who_begin_one_session_at_once_one_gets_it(console):
    answers = await asyncio.gather(*(says(console, token_for(f"user{n}"), session="s") for n in range(10)))
    assert sorted(answer.status for answer in answers) == [200] + [403] * 9


async def test_a_session_stays_its_customers_once_redis_has_lost_it(world, model, database_url):
    shop = Shop(world, database_url)
    async with (console := open_shop(world, model)).http:
        await asyncio.gather(console.start(), world.start())
        await says(console, token_for("ann"), session="s")
        await shop.flush()
        assert (await says(console, token_for("bob"), session="s")).status == 403
        assert (await as_customer(console, token_for("bob"), "/v1/conversation?session=s")).status == 403
        assert (
            "PRIVATE"
            in (await says(console, token_for("ann"), "talk", session="s", text="hi")).json["output"]["reply"]
        )


async def test_a_customer_sees_no_arguments_results_cost_or_approver(world, console):
    ann = token_for("ann")
    async with listening(console, "/v1/conversation/events", token=ann, session="s") as stream:
        parked = await says(console, ann, "clerk", session="s")
        await console.post(parked.park[0], parked.park[1] | {"approve": False, "reason": "A fraud."})
        for _ in range(2):
            await stream.up_to("response")
        await console.turn("plain", "STAFF", session="s", tenant="acme", input={"user_id": "ann"})
        read = await as_customer(console, ann, "/v1/conversation?session=s")
    for seen in (json.dumps([e | {"id": ""} for e in stream.events]), read.text, parked.text):
        assert not re.search(r'"amount"|found|fraud|operator|tokens|cost|trail|usage|version', seen)
        assert '"refund"' in seen
    assert [item.get("result") for item in read.json["turns"][0]["items"] if item["kind"] == "tool"] == [
        {"parcel": "P1", "of": "ann"},
        None,
        None,
    ]


async def test_an_open_stream_shows_no_other_users_turn_and_ends_with_its_token(console):
    async with listening(
        console, "/v1/conversation/events", token=token_for("ann", exp=time.time() + 3), session="s"
    ) as stream:
        await says(console, token_for("bob"), session="s")
        assert await stream.to_end() == []


async def test_each_customer_has_a_rate_that_all_consoles_share(console):
    consoles = [console, await console.another()]
    answers = await asyncio.gather(*(says(consoles[n % 2], token_for("ann")) for n in range(33)))
    assert sorted(answer.status for answer in answers) == [200] * 30 + [429] * 3
    assert (await says(console, token_for("bob"))).status == 200


async def test_only_a_listed_origin_gets_cors_headers(console):
    async def allowed(origin, method="OPTIONS", path="/v1/turns"):
        headers = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        answer = await console.request(method, path, None, headers=headers)
        assert "Access-Control-Allow-Credentials" not in answer.headers
        return answer.headers.get("Access-Control-Allow-Origin")

    assert (
        await allowed("https://shop.example")
        == await allowed("https://shop.example", "POST")
        == "https://shop.example"
    )
    assert [
        await allowed(origin) for origin in ("https://shop.example.evil", "http://shop.example", "null")
    ] == [None] * 3
    assert await allowed("https://shop.example", "GET", "/inbox") is None
    console.users_file.write_text("users:")

    async def is_refused():
        return not await allowed("https://shop.example")

    await until(is_refused)
    assert (await says(console, token_for("ann"))).status == 401


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"secret_env": None}, "give `issuer`, or `secret_env`"),
        ({"secret_env": None, "issuer": "http://login.example"}, "must start with https://"),
        ({"secret_env": "UNSET_VARIABLE"}, "secret_env: name an environment variable"),
        ({"origins": ["*"]}, "origins.0: write each origin as"),
        ({"origins": ["https://shop.example/chat"]}, "with no path"),
        ({"agents": []}, "agents: List should have at least 1 item"),
        ({"agent": "a"}, "unknown key; the keys here are issuer, secret_env"),
    ],
)
def test_a_fault_among_the_customers_is_named(tmp_path, monkeypatch, change, fault):
    monkeypatch.setenv("SHOP_SECRET", SECRET)
    with pytest.raises(PackFault, match=re.escape(fault)):
        read_users(tmp_path, json.dumps({"customers": [SHOP | {"agents": ["a"]} | change]}).encode())


def test_origins_are_read_as_browsers_send_them_and_a_user_can_be_added_with_no_secret_at_hand(
    tmp_path, monkeypatch
):
    entry = SHOP | {"agents": ["a"], "origins": ["HTTPS://Shop.Example:443/", "http://localhost:5173"]}
    (path := tmp_path / "users.yaml").write_text(json.dumps({"customers": [entry]}))
    add_user(path, "sam", "viewer", (), replace=False)
    monkeypatch.setenv("SHOP_SECRET", SECRET)
    assert (len((users := Users(path)).by_hash), users.issuers[0].origins) == (
        1,
        ["https://shop.example", "http://localhost:5173"],
    )
