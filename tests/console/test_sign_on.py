"""Single sign-on: in Chromium with a real provider, and with a provider that can be made to lie."""

import json
import re
import time
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from playwright.async_api import expect

from aw_serve.console.users_format import SignIn
from aw_serve.local_servers import free_port
from tests.console.test_pages import button
from tests.harness.console import Console, token_of
from tests.harness.issuer import Issuer
from tests.harness.replica import Replica
from tests.harness.support import open_support
from tests.harness.waiting import until

PROVIDER = Path(__file__).parents[1] / "chat" / "clients" / "provider.js"
SECRET = "the console's secret at its provider"
GROUPS = {
    "finance": {"role": "approver", "tenants": ["acme"]},
    "support": {"role": "approver"},
    "sre": {"role": "operator", "tenants": ["lab"]},
}


def sign_in(issuer):
    return {"issuer": issuer, "client_id": "aw-serve", "client_secret_env": "CLIENT_SECRET", "groups": GROUPS}


def beside(world, issuer):
    open_support(world)
    world.configure(CLIENT_SECRET=SECRET)
    return Console(world, sign_in=sign_in(issuer))


@pytest.fixture
async def console(world):
    address = f"127.0.0.1:{free_port()}"
    command = ["node", PROVIDER, f"http://{address}/sign-in/callback", SECRET]
    provider = Replica({}, world.folder / "provider.log", command)
    try:
        console = beside(world, (await until(lambda: re.search(r"issuer (http\S+)\n", provider.text)))[1])
        async with console.http:
            yield await console.start(console=address)
    finally:
        provider.kill()


async def signed_on(browser, console, who, path="/inbox"):
    page = await browser()
    await page.goto(console.url + path)
    await page.get_by_role("link", name="Sign in with your company account").click()
    await page.get_by_label("Who").fill(who)
    await page.keyboard.press("Enter")
    await page.wait_for_url(f"{console.url}/**")
    await page.wait_for_load_state()
    return page


async def test_two_members_of_finance_approve_a_large_refund_that_a_member_of_support_cannot(
    world, console, browser
):
    await world.start()
    route, park = (await console.turn("large", tenant="acme")).park
    link = route.replace("/v1/runs", "/inbox").removesuffix("/resume")
    sam, ann, bob = [
        await signed_on(browser, console, who, link)
        for who in ("sam+support", "ann+finance", "bob+finance+other")
    ]
    await expect(sam.get_by_text("Only a member of finance can decide this.")).to_be_visible()
    await expect(button(sam, "Approve")).to_have_count(0)
    csrf = {"X-CSRF-Token": await sam.locator("[name=csrf-token]").get_attribute("content")}
    claimed = park | {"approve": True, "groups": ["finance"]}
    assert (await sam.request.post(console.url + route, data=claimed, headers=csrf)).status in (403, 422)

    await button(ann, "Approve").click()
    await expect(ann.get_by_text("You have approved this already")).to_be_visible()
    await expect(bob.get_by_text("Approved so far by ann@shop.example")).to_be_visible()
    users = json.loads(console.users_file.read_text())
    users["users"]["ann"] = users["users"].pop("approver") | {"groups": ["finance"]}
    console.users_file.write_text(json.dumps(users))
    await until(lambda: console.process.logged("read the users file"))
    by_token = await console.post(route, park | {"approve": True}, "approver")
    assert (by_token.status, "approved this already" in by_token.text, world.effects()) == (403, True, [])

    await button(bob, "Approve").click()
    await expect(bob.get_by_role("heading", name="Approved by bob@shop.example")).to_be_visible()
    assert [effect["amount"] for effect in world.effects("payout")] == [5000]


async def test_someone_in_no_listed_group_cannot_sign_on_and_a_member_sees_only_their_tenants(
    world, console, browser
):
    await world.start()
    await console.turn("large", "PRIVATE", tenant="globex")
    stranger = await signed_on(browser, console, "eve+sales")
    await expect(stranger.get_by_text("You are in no group that may use this console.")).to_be_visible()
    await stranger.goto(f"{console.url}/inbox")
    await expect(stranger.get_by_label("Token")).to_be_visible()
    ann = await signed_on(browser, console, "ann+finance")
    await expect(ann.get_by_text("Nothing is waiting")).to_be_visible()
    console.users_file.write_text(console.users_file.read_text().replace("finance", "accounts"))
    await expect(ann.get_by_role("link", name="Sign in again")).to_be_visible()


async def test_a_wrong_state_nonce_issuer_or_audience_signs_nobody_in(world):
    async with Issuer() as issuer, (console := beside(world, issuer.url)).http:
        await console.start()

        async def signs_in(state=None, cookie=None, forge=None, **claims):
            begun = await console.get("/sign-in/provider", None)
            asked = dict(parse_qsl(urlsplit(begun.headers["Location"]).query))
            assert asked["code_challenge_method"] == "S256"
            right = {
                "aud": "aw-serve",
                "nonce": asked["nonce"],
                "iat": int(time.time()),
                "exp": int(time.time()) + 600,
                "groups": ["support"],
            }
            token = issuer.token(**right | claims)
            if forge:
                token = jwt.encode(
                    jwt.decode(token, options={"verify_signature": False}), *forge, {"kid": "first"}
                )
            headers = {"Cookie": cookie or begun.headers["Set-Cookie"].partition(";")[0]}
            query = {"code": token, "state": state or asked["state"]}
            ended = await console.request("GET", "/sign-in/callback", None, headers=headers, params=query)
            assert ("Set-Cookie" in ended.headers, ended.status) in [(True, 303), (False, 401), (False, 403)]
            return ended.status == 303

        assert await signs_in()
        for wrong in (
            {"state": "another"},
            {"cookie": "a=b"},
            {"nonce": "another"},
            {"nonce": None},
            {"nonce": None, "nonce_supported": False},
            {"iss": "https://other.example"},
            {"aud": "other"},
            {"aud": "other", "azp": "aw-serve"},
            {"exp": int(time.time()) - 3600},
            {"groups": None},
            {"forge": (None, "none")},
            {"forge": (SECRET, "HS256")},
            {"forge": (rsa.generate_private_key(65537, 2048), "RS256")},
        ):
            assert (wrong, await signs_in(**wrong)) == (wrong, False)
        issuer.is_away = True
        away = await (await console.another()).get("/sign-in/provider", None)
        assert (away.status, SECRET in console.process.text) == (503, False)
        assert (
            await console.request("POST", "/sign-in", None, data={"token": token_of("viewer")})
        ).status == 303


@pytest.mark.parametrize(
    ("groups", "role", "tenants", "in_globex"),
    [
        (["finance"], "approver", ("acme",), []),
        (["finance", "support"], "approver", (), ["support"]),
        (["support", "sre"], "operator", ("lab",), ["support"]),
    ],
)
def test_no_mix_of_groups_gives_more_in_a_tenant_than_one_of_them_does(
    monkeypatch, groups, role, tenants, in_globex
):
    monkeypatch.setenv("CLIENT_SECRET", SECRET)
    user = SignIn(**sign_in("https://login.example")).member(["ann"], groups, 0)
    assert (user.role, user.tenants, user.groups_in("globex")) == (role, tenants, in_globex)
