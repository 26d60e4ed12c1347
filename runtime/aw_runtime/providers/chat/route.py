"""Sends Chat Completions requests over aiohttp. The SDK's client supplies only the URL and the headers."""

import asyncio
import io
import re
from collections.abc import Callable
from contextlib import suppress
from urllib.request import getproxies, proxy_bypass

import aiohttp
from openai import AsyncAzureOpenAI, AsyncOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.settings import ModelSettings
from pydantic_core import to_json
from yarl import URL

from aw_runtime.core.messages import BadRequest, ContextTooLong, ModelAnswer, ModelError, ModelRequest
from aw_runtime.providers.chat import ollama
from aw_runtime.providers.chat.reader import Reader
from aw_runtime.providers.chat.writer import Writer
from aw_runtime.providers.errors import ended_early, provider_error, retry_after_in
from aw_runtime.providers.pacing import Pacer

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10)
_KEEPALIVE_SECONDS = 15
_DRAIN_SECONDS = 0.1
_TOOLS_NEED_RESPONSES = "openai_chat_function_tools_require_reasoning_off"
_USE_RESPONSES = re.compile(r"(use|supported in) (the )?(/?v1/responses|Responses API)", re.IGNORECASE)
_THINKS_UNTAGGED = re.compile(r"\br1\b|qwq|thinking", re.IGNORECASE)


class ChatRoute:
    alternates = True

    def __init__(self, model: OpenAIChatModel, settings: ModelSettings) -> None:
        self.model, self.system, self.settings = model, model.system, settings
        self._writer = Writer(model, settings)
        self._url, self._headers = _address(model.client, model.model_name), _headers(model.client)
        proxies = {} if proxy_bypass(self._url.host or "") else getproxies()
        self._proxy = proxies.get(self._url.scheme) or proxies.get("all")
        self._expects_thought = bool(_THINKS_UNTAGGED.search(model.model_name))
        # Ask OpenAI's profile of the model, since Azure's profiles lack this flag.
        needs_responses = (OpenAIProvider.model_profile(model.model_name) or {}).get(_TOOLS_NEED_RESPONSES)
        self._refused = {"tools": bool(needs_responses and self._writer.reasons), "text": False}
        self._sessions: dict[asyncio.AbstractEventLoop, aiohttp.ClientSession] = {}

    def takes(self, request: ModelRequest) -> bool:
        if self._refused["tools" if request.tools else "text"]:
            return False
        files = (file for message in request.messages for file in message.attachments or ())
        pdfs = [file for file in files if file.media_type.endswith("pdf")]
        if pdfs and self.system == "azure":
            return False
        return not (self._url.host == "api.openai.com" and any(pdf.url for pdf in pdfs))

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None] | None) -> ModelAnswer:
        answer = await self._answer(request, on_text)
        if self.system == "ollama" and await self._was_cut(request, answer.tokens_in):
            raise ContextTooLong(
                f"Ollama cut the prompt to {answer.tokens_in} tokens; raise OLLAMA_CONTEXT_LENGTH"
            )
        return answer

    async def _answer(self, request: ModelRequest, on_text: Callable[[str], None] | None) -> ModelAnswer:
        while True:
            body = self._writer.body(request, on_text is not None)
            try:
                return await self._send(to_json(body), on_text)
            except ModelError as error:
                # A deployment may have any name, so this error may be the first sign that its model needs
                # Responses.
                if not error.retryable and _USE_RESPONSES.search(str(error)):
                    self._refused["tools" if request.tools else "text"] = True
                if not (isinstance(error, BadRequest) and self._writer.adapt(body, str(error))):
                    raise
            except aiohttp.ClientConnectorError as error:
                raise ModelError(f"can't connect to the provider: {error}", retryable=True) from None
            except (aiohttp.ClientError, OSError) as error:
                # The error's repr would show the request's headers.
                raise ModelError(f"{type(error).__name__}: {error!s:.200}", retryable=True) from None

    async def _was_cut(self, request: ModelRequest, counted: int) -> bool:
        if (cut := ollama.was_cut(request, counted)) or not ollama.is_at_a_limit(counted):
            return cut
        return (await self._answer(ollama.padded(request), None)).tokens_in <= counted

    async def aclose(self) -> None:
        if session := self._sessions.pop(asyncio.get_running_loop(), None):
            await session.close()

    async def _send(self, body: bytes, on_text: Callable[[str], None] | None) -> ModelAnswer:
        reader = Reader(self.system, self.settings.get("max_tokens"), self._expects_thought)
        # aiohttp warns of a large body that is given as bytes.
        async with self._session().post(
            self._url, data=io.BytesIO(body), proxy=self._proxy, allow_redirects=False
        ) as response:
            if response.status >= 300:
                text = (await response.read())[:8000].decode(errors="replace")
                raise provider_error(response.status, text, retry_after_in(response.headers))
            try:
                await self._read(response, reader, on_text)
                answer = reader.answer()
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
                problem = (
                    f"the answer is not one of Chat Completions ({type(error).__name__}); check llm.base_url"
                )
                raise ModelError(problem, retryable=True) from None
        if answer.text or reader.had_unopened_thought:
            self._expects_thought = reader.had_unopened_thought
        self._writer.unescape_answer(answer)
        return answer

    async def _read(
        self, response: aiohttp.ClientResponse, reader: Reader, on_text: Callable[[str], None] | None
    ) -> None:
        """Read a stream or a whole response. The first byte decides, since some servers ignore `stream`."""
        content, pacer, data = response.content, Pacer(), b""
        while not data.strip():  # Some servers send blank lines while the model works.
            if not (data := await content.readany()):
                raise ended_early()
        if data.lstrip().startswith(b"{"):
            return reader.read_whole(data + await content.read())
        try:
            while data:
                chunks_before, text = reader.chunks, reader.read_stream(data)
                # A keep-alive comment isn't progress, so it mustn't restart the timeout.
                if on_text and reader.chunks > chunks_before:
                    on_text(self._writer.unescape(text))
                if reader.done:
                    return await _drain(content)
                pacer.may_hold |= bool(on_text and text) or reader.is_calling
                await pacer.before_read(response)
                data = await content.readany()
                pacer.note_read(response)
        except aiohttp.ClientError:
            if not reader.finish:
                raise
        reader.read_stream(b"\n")
        return None

    def _session(self) -> aiohttp.ClientSession:
        loop = asyncio.get_running_loop()
        if (session := self._sessions.get(loop)) is None:
            self._sessions = {other: kept for other, kept in self._sessions.items() if not other.is_closed()}
            # No cap on connections: a replica's concurrency is the cap.
            session = self._sessions[loop] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS),
                headers=self._headers,
                timeout=_TIMEOUT,
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return session


async def _drain(content: aiohttp.StreamReader) -> None:
    """Read the response to its end if that is quick, so that the connection can be reused."""
    if not content.at_eof():
        with suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                await content.read()


def _address(client: AsyncOpenAI, model: str) -> URL:
    url = URL(str(client.base_url))
    if isinstance(client, AsyncAzureOpenAI) and "/deployments" not in url.path:
        url = url / "deployments" / model
    return (url / "chat/completions").with_query(
        {name: str(value) for name, value in client.default_query.items()}
    )


def _headers(client: AsyncOpenAI) -> dict[str, str]:
    given = {name: value for name, value in client.default_headers.items() if isinstance(value, str)}
    headers = {name: value for name, value in given.items() if not name.lower().startswith("x-stainless")}
    key = {"api-key": client.api_key} if isinstance(client, AsyncAzureOpenAI) else client.auth_headers
    return headers | key | {"User-Agent": "aw-serve", "Accept": "application/json, text/event-stream"}
