"""Searches by meaning, with vectors from an OpenAI-compatible endpoint."""

import asyncio
import contextvars
import os
from collections.abc import Sequence

import aiohttp
import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from aw_runtime.core.addresses import OPENAI_URL, same_address
from aw_runtime.core.features import GREENTIC_EMBED, Embedding
from aw_runtime.engine.faults import describe, keep_secret
from aw_runtime.engine.usercode import in_thread

BATCH, BATCH_SECONDS, QUERY_SECONDS, WARM_SECONDS = 32, 120, 5, 20
_FIRST_BACKOFF, _MAX_BACKOFF = 1, 60
_SHORTEST_TEXT = 200


class EmbeddingError(Exception):
    pass


class _MaybeTooLarge(EmbeddingError):
    """The request may have had too many texts, or too long a text. Only the status hints at it, as messages vary."""


class Vectors:
    """A vector index.

    The texts are embedded in the background from the first use, and failures are retried for ever.
    """

    def __init__(self, embedding: Embedding, texts: Sequence[str]) -> None:
        self._endpoint, self._texts = _endpoint_of(embedding), texts
        self._matrix: NDArray[np.float32] | None = None
        self._fault: str | None = None
        self._task: asyncio.Task[None] | None = None
        self._http: aiohttp.ClientSession | None = None
        self._tried = asyncio.Event()
        self._batch = BATCH

    async def warm(self) -> str | None:
        """Start embedding, and wait up to WARM_SECONDS for it.

        Returns None once it is done, or else the reason why not.
        """
        if not self._task:
            self._task = asyncio.create_task(self._embed_all(), context=contextvars.Context())
            asyncio.get_running_loop().call_later(WARM_SECONDS, self._tried.set)
        await self._tried.wait()
        return None if self._matrix is not None else self._fault or "the documents are still being embedded"

    async def search(self, queries: list[str], count: int) -> list[list[int]]:
        """For each query, the numbers of the nearest texts."""
        if fault := await self.warm():
            raise EmbeddingError(fault)
        async with asyncio.timeout(QUERY_SECONDS):
            matrix, vectors = self._matrix, [*await self._embed_first(queries)]
            while len(vectors) < len(queries):
                vectors.extend(await self._embed_first(queries[len(vectors) :]))
        nearest: list[list[int]] = await in_thread(
            lambda: [np.argsort(-(matrix @ vector))[:count].tolist() for vector in vectors]
        )
        return nearest

    async def aclose(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        if self._http:
            await self._http.close()

    async def _embed_all(self) -> None:
        matrix, done, backoff = None, 0, _FIRST_BACKOFF
        while done < len(self._texts):
            try:
                batch = await self._embed_first(self._texts[done : done + BATCH])
                if matrix is None:
                    matrix = np.empty((len(self._texts), batch.shape[1]), np.float32)
                matrix[done : done + len(batch)] = batch
                done, backoff = done + len(batch), _FIRST_BACKOFF
            except Exception as error:
                self._fault = describe(error).partition(": ")[2] or type(error).__name__
                self._tried.set()
                await asyncio.sleep(backoff)
                backoff = min(backoff * 2, _MAX_BACKOFF)
        self._matrix = matrix
        self._tried.set()

    async def _embed_first(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Embed as many of the first texts as the endpoint takes at once.

        A text that is refused alone is shortened.
        """
        texts, limit = texts[: self._batch], self._batch
        while True:
            try:
                vectors = await self._embed(texts)
            except _MaybeTooLarge:
                if len(texts) > 1:
                    texts = texts[: (limit := len(texts) // 2)]
                elif len(texts[0]) > _SHORTEST_TEXT:
                    texts, limit = [texts[0][: len(texts[0]) // 2]], BATCH
                else:
                    raise
            else:
                self._batch = limit
                return vectors

    async def _embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Request the texts' vectors, and scale them to unit length."""
        url, key, model = self._endpoint
        self._http = self._http or aiohttp.ClientSession(trust_env=True)
        async with self._http.post(
            f"{url.rstrip('/')}/embeddings",
            json={"model": model, "input": texts},
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(BATCH_SECONDS),
            allow_redirects=False,
        ) as response:
            body = await response.read()
        if response.status != 200:
            raise (_MaybeTooLarge if response.status in (400, 413, 422, 500) else EmbeddingError)(
                f"the endpoint answered {response.status}, {body[:300].decode(errors='replace')}"
            )
        rows = sorted(from_json(body)["data"], key=lambda row: row.get("index", 0))
        vectors = np.array([row["embedding"] for row in rows], np.float32)
        if vectors.ndim != 2 or len(vectors) != len(texts) or not np.isfinite(vectors).all():
            raise EmbeddingError("the endpoint didn't give one vector for each text")
        unit: NDArray[np.float32] = vectors / np.maximum(
            np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12
        )
        return unit


def _endpoint_of(embedding: Embedding) -> tuple[str, str, str]:
    """The address, key and model. Raises EmbeddingError, which names the variable to set."""
    prefix = GREENTIC_EMBED if embedding.is_greentic else "OPENAI_"
    variable = embedding.api_key_env or f"{prefix}API_KEY"
    usual_url = os.getenv(f"{prefix}BASE_URL", "").strip()
    url = embedding.base_url or usual_url
    # OPENAI_API_KEY was set for OPENAI_BASE_URL, or else for OpenAI.
    key_fits = embedding.api_key_env or not url or same_address(url, usual_url or OPENAI_URL)
    key = os.getenv(variable, "").strip() if key_fits else ""
    if not key and (not url or (embedding.api_key_env and not embedding.is_greentic)):
        raise EmbeddingError(f"set the variable {variable}")
    if not (model := embedding.model or os.getenv(f"{prefix}MODEL", "").strip()):
        raise EmbeddingError(f"set the variable {prefix}MODEL")
    return url or OPENAI_URL, key and keep_secret(key), model
