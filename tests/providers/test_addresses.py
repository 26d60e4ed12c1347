"""A key goes only to the address that it was set for. Each variable's value here is `value-of-` and its name."""

import re
import ssl
from contextlib import AsyncExitStack, aclosing

import pytest

from aw_runtime import Agent, Session
from aw_runtime.core.features import Embedding
from aw_runtime.core.spec import Llm
from aw_runtime.providers.access import find_access
from aw_runtime.retrieval.vectors import Vectors
from tests.harness.canned import AWS, canned
from tests.harness.topologies import certificates

OPENAI, ANTHROPIC, GREENTIC = "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GREENTIC_LLM_API_KEY"
EXTRAS = "OPENAI_ORG_ID OPENAI_PROJECT_ID OPENAI_CUSTOM_HEADERS"
AMBIENT = f"{EXTRAS} OPENAI_ADMIN_KEY ANTHROPIC_CUSTOM_HEADERS ANTHROPIC_AUTH_TOKEN"
GATEWAY = f"GREENTIC_LLM_BASE_URL=a {GREENTIC}"
# Each provider's variable for its key, what goes with that key, and its variable for its address.
PROVIDERS = {
    "openai": (OPENAI, EXTRAS, "OPENAI_BASE_URL"),
    "openai-responses": (OPENAI, EXTRAS, "OPENAI_BASE_URL"),
    "anthropic": (ANTHROPIC, "ANTHROPIC_CUSTOM_HEADERS", "ANTHROPIC_BASE_URL"),
    "azure": ("AZURE_OPENAI_API_KEY", "", "AZURE_OPENAI_ENDPOINT"),
    "bedrock": ("AWS_BEARER_TOKEN_BEDROCK", "", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME"),
    "deepseek": ("DEEPSEEK_API_KEY", "", "DEEPSEEK_BASE_URL"),
    "litellm": ("LITELLM_API_KEY", "", "LITELLM_BASE_URL"),
    "ollama": ("OLLAMA_API_KEY", "", "OLLAMA_BASE_URL"),
    "openrouter": ("OPENROUTER_API_KEY", "", "OPENROUTER_BASE_URL"),
}
AT_A, AT_B = {"base_url": "a"}, {"base_url": "b"}

# The variables; the model and its fallbacks; the secrets that the servers a and b get, or None for no request.
CASES = {
    "its own address": ("{key} {url}=a", [{}], "{key} {extras}", None),
    "the file's address": ("{key} " + GREENTIC, [AT_A], "{key} {extras}", None),
    "the file's address isn't the key's": ("{key} {url}=b", [AT_A], "", None),
    "the gateway": ("{key} " + GATEWAY, [{}, {}], GREENTIC, None),
    "the gateway, with no key of its own": ("{key} GREENTIC_LLM_BASE_URL=a", [{}], "", None),
    "the gateway, named in the file": ("{key} " + GATEWAY, [AT_A], GREENTIC, None),
    "its own address, beside the gateway": ("{key} {url}=b " + GATEWAY, [{}], None, "{key} {extras}"),
    "Greentic's key is this provider's": ("GREENTIC_LLM_PROVIDER={name} " + GATEWAY, [{}], GREENTIC, None),
    "a fallback elsewhere": ("{key} {url}=a " + GREENTIC, [{}, AT_B], "{key} {extras}", ""),
    "a fallback beside the file's address": ("{key}", [AT_A, AT_B], "{key} {extras}", ""),
    "a fallback beside the gateway": ("{key} " + GATEWAY, [{}, AT_B], GREENTIC, ""),
    "a fallback at the key's address": ("{key} {url}=b", [AT_A, AT_B], "", "{key} {extras}"),
    "a fallback's own variable": (
        "{key} MINE",
        [AT_A, AT_B | {"api_key_env": "MINE"}],
        "{key} {extras}",
        "MINE",
    ),
    "a tenant's key": ("{key}", [AT_A | {"credential_ref": "main"}, AT_B], "TENANT", ""),
    "a fallback's tenant's key": (
        "{key} " + GATEWAY,
        [{}, AT_B | {"credential_ref": "main"}],
        GREENTIC,
        "TENANT",
    ),
}


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    return certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def tls(request, monkeypatch, pems):
    """boto3 sends a bearer token only over TLS."""
    if "bedrock" not in request.node.name:
        return None
    monkeypatch.setenv("AWS_CA_BUNDLE", pems[0])
    (context := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)).load_cert_chain(*pems[1:])
    return context


@pytest.fixture
async def servers(monkeypatch, tmp_path, tls):
    (tmp_path / "main").write_text("value-of-TENANT")
    settings = AWS | {"AW_SERVE_CREDENTIALS_DIR": str(tmp_path), "OPENAI_API_VERSION": "2025-04-01-preview"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    async with AsyncExitStack() as stack:
        yield {name: await stack.enter_async_context(canned(401, tls=tls)) for name in "ab"}


def set_variables(monkeypatch, servers, variables):
    for name, _, value in (each.partition("=") for each in f"{AMBIENT} {variables}".split()):
        secret = "X-Custom: " * name.endswith("HEADERS") + f"value-of-{name}"
        monkeypatch.setenv(name, servers[value].url if value in servers else value or secret)


def addressed(servers, settings):
    return settings | ({"base_url": servers[settings["base_url"]].url} if "base_url" in settings else {})


def secrets_at(server):
    sent = str([[*headers.values()] for headers in server.seen]).replace("dummy-access-id", "value-of-AWS")
    return set(re.findall(r"value-of-(\w+)", sent)) if server.seen else None


async def ask(provider, llms):
    first, *fallbacks = ({"provider": provider, "model": "vendor/model", **llm} for llm in llms)
    async with aclosing(Agent(llm=first | {"fallbacks": fallbacks or None})) as agent:
        await Session(agent).send("go")


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(("variables", "llms", "at_a", "at_b"), CASES.values(), ids=CASES)
async def test_which_secrets_each_server_gets(monkeypatch, servers, provider, variables, llms, at_a, at_b):
    names = dict(zip(("key", "extras", "url"), PROVIDERS[provider], strict=True), name=provider)
    set_variables(monkeypatch, servers, variables.format(**names))
    await ask(provider, [addressed(servers, llm) for llm in llms])
    expected = [None if secrets is None else set(secrets.format(**names).split()) for secrets in (at_a, at_b)]
    assert [*map(secrets_at, servers.values())] == expected


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("status", [302, 307])
async def test_no_key_follows_a_redirect(monkeypatch, servers, tls, provider, status):
    set_variables(monkeypatch, servers, "MINE")
    async with canned(status, headers={"Location": servers["b"].url}, tls=tls) as moved:
        await ask(provider, [{"base_url": moved.url, "api_key_env": "MINE"}])
    assert (secrets_at(moved), secrets_at(servers["b"])) == ({"MINE"}, None)


@pytest.mark.parametrize("provider", ["openai", "openai-responses", "anthropic", "ollama"])
@pytest.mark.parametrize("variables", [GATEWAY, f"{GREENTIC} GREENTIC_LLM_PROVIDER=groq"])
async def test_greentics_key_goes_to_no_other_address_or_provider(monkeypatch, servers, provider, variables):
    set_variables(monkeypatch, servers, variables)
    await ask(provider, [addressed(servers, AT_B)])
    assert secrets_at(servers["b"]) == set()


async def test_a_fallback_on_another_provider_has_that_providers_key_and_address(monkeypatch, servers):
    set_variables(monkeypatch, servers, f"{GATEWAY} {OPENAI} {ANTHROPIC} ANTHROPIC_BASE_URL=b")
    await ask("openai", [{}, {"provider": "anthropic"}])
    assert [*map(secrets_at, servers.values())] == [{GREENTIC}, {ANTHROPIC, "ANTHROPIC_CUSTOM_HEADERS"}]


@pytest.mark.parametrize("own", [{"api_key_env": "MINE"}, {"credential_ref": "main"}])
async def test_an_agents_own_key_needs_a_base_url_if_there_is_a_gateway(monkeypatch, servers, own):
    set_variables(monkeypatch, servers, f"{GATEWAY} MINE")
    with pytest.raises(ValueError, match="add `base_url`"):
        await ask("openai", [own])
    await ask("openai", [addressed(servers, own | AT_A)])
    assert secrets_at(servers["a"]) in ({"MINE"}, {"TENANT"})


@pytest.mark.parametrize(
    ("variables", "base_url", "url"),
    [
        (f"{GATEWAY} GREENTIC_LLM_PROVIDER=anthropic", None, None),
        (GATEWAY, "https://API.openai.com/v1/", "https://API.openai.com/v1/"),
    ],
)
async def test_the_providers_own_host_gets_its_own_key(monkeypatch, servers, variables, base_url, url):
    set_variables(monkeypatch, servers, f"{variables} {OPENAI}")
    access = find_access(
        Llm(provider="openai", model="m", base_url=base_url), Llm(provider="openai", model="m"), ()
    )
    assert (access.key, access.url) == (f"value-of-{OPENAI}", url)


@pytest.mark.parametrize(
    ("variables", "embedding", "secrets"),
    [
        (f"{OPENAI} OPENAI_BASE_URL=a", {}, {OPENAI}),
        (f"{OPENAI} OPENAI_BASE_URL=a", AT_A, {OPENAI}),
        (f"{OPENAI} OPENAI_BASE_URL=b", AT_A, set()),
        (f"{OPENAI} {GATEWAY}", AT_A, set()),
        (f"{OPENAI} MINE", AT_A | {"api_key_env": "MINE"}, {"MINE"}),
        (OPENAI, AT_A | {"api_key_env": OPENAI}, {OPENAI}),
    ],
)
async def test_which_secrets_an_embeddings_endpoint_gets(monkeypatch, servers, variables, embedding, secrets):
    set_variables(monkeypatch, servers, variables)
    async with aclosing(Vectors(Embedding(model="m", **addressed(servers, embedding)), ["text"])) as vectors:
        await vectors.warm()
    assert secrets_at(servers["a"]) == secrets
