"""An endpoint for embeddings that refuses what OpenAI's does, and answers out of order, as it may."""

from aiohttp import web


class Embedder:
    """`meanings` maps words to the dimensions that they stand for."""

    def __init__(self, meanings, key, most_texts=2048, longest_text=30_000):
        self._most, self._longest, self.refusals = most_texts, longest_text, 0
        self._meanings, self._key, self.failing, self.models = meanings, key, False, set()

    async def __aenter__(self):
        (app := web.Application()).router.add_post("/v1/embeddings", self._answer)
        self._runner = web.AppRunner(app)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _answer(self, request):
        body, given = await request.json(), request.headers.get("Authorization")
        self.models.add(body["model"])
        if self.failing or given != f"Bearer {self._key}":
            return web.json_response(
                {"error": {"message": f"no: {given}"}}, status=503 if self.failing else 401
            )
        if not (
            0 < len(body["input"]) <= self._most and all(0 < len(t) <= self._longest for t in body["input"])
        ):
            self.refusals += 1
            return web.json_response({"error": {"message": "'$.input' is invalid"}}, status=400)
        data = [{"index": index, "embedding": self._vector(text)} for index, text in enumerate(body["input"])]
        return web.json_response({"object": "list", "data": data[::-1]})

    def _vector(self, text):
        found = {place for word, place in self._meanings.items() if word in text.lower()}
        return [float(place in found) for place in range(7)] + [0.5]
