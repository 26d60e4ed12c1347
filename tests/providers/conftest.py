import pytest

from aw_runtime import Agent, Session
from tests.runtime.kit import add

LLMS = {
    "chat": {"provider": "openai", "model": "gpt-4o-mini"},
    "responses": {"provider": "openai", "model": "gpt-5.6"},
    "anthropic": {"provider": "anthropic", "model": "claude-sonnet-5-5"},
}
KEY = "a-very-secret-value"


def llm_at(fake, provider, /, **more):
    llm = {**LLMS[provider], "api_key_env": "MY_LLM", **more}
    return llm | {"base_url": fake.url + "/v1" * (llm["provider"] != "anthropic")}


@pytest.fixture(params=LLMS)
def provider(request):
    """The wire format."""
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
async def connect(request, provider, monkeypatch):
    monkeypatch.setenv("MY_LLM", KEY)
    agents = []

    def connect(fake, llm=(), tools=(add,), limits=(), **settings):
        limits = {"llm_retry_backoff": 1, **dict(limits)}
        agents.append(Agent(llm=llm_at(fake, provider, **dict(llm)), tools=tools, limits=limits, **settings))
        session = Session(agents[-1], deps=(done := []), observers=[(events := []).append] * request.param)
        session.events, session.streams, session.done = events, request.param, done
        return session

    yield connect
    for agent in agents:
        await agent.aclose()


def heard(session):
    """The text that a caller is left showing, who clears it at each `model.started`."""
    latest = max((i for i, event in enumerate(session.events) if event["type"] == "model.started"), default=0)
    return "".join(event.get("text", "") for event in session.events[latest:])
