"""A model of as much of JetStream as a replica uses: streams, and their API. `consumer_model.py` has the consumer."""

import json
import re
import time
from base64 import b64encode
from collections import Counter
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

from tests.simulation.consumer_model import Consumer

_MESSAGE_ID = re.compile(rb"\r\nNats-Msg-Id: *(.*?)\r\n")
_DEFAULTS = {"retention": "limits", "max_msgs": -1, "max_bytes": -1, "max_msg_size": -1}
_DEFAULT_WINDOW = 120 * 10**9


class Refusal(Exception):
    def __init__(self, code, number, description):
        self.answer = {"error": {"code": code, "err_code": number, "description": description}}


class Message(NamedTuple):
    subject: bytes
    head: bytes
    body: bytes
    nanoseconds: int


def matches(pattern, subject):
    return pattern == subject or bool(_compiled(pattern).fullmatch(subject))


@lru_cache(1024)
def _compiled(pattern):
    return re.compile(re.escape(pattern).replace(rb"\*", rb"[^.]+").replace(b">", b".+"))


def timestamp(nanoseconds):
    seconds, rest = divmod(nanoseconds, 10**9)
    return f"{datetime.fromtimestamp(seconds, UTC).isoformat()[:19]}.{rest:09}Z"


class Stream:
    def __init__(self, config):
        self.config, self.created = _DEFAULTS | config, timestamp(time.time_ns())
        self.name, self.subjects = config["name"], [subject.encode() for subject in config["subjects"]]
        self.messages, self.consumers, self.last, self._ids, self._latest = {}, {}, 0, {}, 0

    def store(self, subject, head, body):
        self._latest = now = max(time.time_ns(), self._latest + 1000)
        if found := _MESSAGE_ID.search(head):
            number, stored_at = self._ids.get(found[1], (0, 0))
            if now < stored_at + (self.config.get("duplicate_window") or _DEFAULT_WINDOW):
                return {"stream": self.name, "seq": number, "duplicate": True}
            self._ids[found[1]] = self.last + 1, now
        self.last += 1
        self.messages[self.last] = Message(subject, head, body, now)
        for consumer in self.consumers.values():
            consumer.serve()
        return {"stream": self.name, "seq": self.last}

    def restore(self, number, message):
        self.messages = dict(sorted([*self.messages.items(), (number, message)]))

    def info(self, asked):
        first = next(iter(self.messages), self.last + bool(self.last))
        state = {"messages": len(self.messages), "bytes": 0, "first_seq": first, "last_seq": self.last}
        state["consumer_count"] = len(self.consumers)
        if self.messages and (gaps := self.last - first + 1 - len(self.messages)):
            state["num_deleted"] = gaps
            if asked.get("deleted_details"):
                state["deleted"] = [n for n in range(first, self.last + 1) if n not in self.messages]
        if asked.get("subjects_filter") and self.messages:
            state["subjects"] = Counter(message.subject.decode() for message in self.messages.values())
        return {"config": self.config, "created": self.created, "state": state}

    def get(self, asked):
        number = asked["seq"]
        if pattern := asked.get("next_by_subj", "").encode():
            later = (n for n in range(number, self.last + 1) if n in self.messages)
            number = next((n for n in later if matches(pattern, self.messages[n].subject)), 0)
        if not (message := self.messages.get(number)):
            raise Refusal(404, 10037, "no message found")
        found = {"subject": message.subject.decode(), "seq": number, "time": timestamp(message.nanoseconds)}
        parts = {"hdrs": message.head, "data": message.body}
        return {"message": found | {name: b64encode(part).decode() for name, part in parts.items() if part}}

    def delete(self, asked):
        if not asked:
            raise Refusal(400, 10003, "bad request")
        assert asked["seq"] <= self.last, "In a cluster, the stream would reset itself again and again"
        if not self.messages.pop(asked["seq"], None):
            raise Refusal(500, 10057, "no message found")
        return {"success": True}


class JetStream:
    def __init__(self, server, loop, rng):
        self._server, self._loop, self._rng = server, loop, rng
        self.streams = {}
        self.has_leader = True
        """With none, it neither answers nor acts."""

    @property
    def consumers(self):
        return [consumer for stream in self.streams.values() for consumer in stream.consumers.values()]

    def receive(self, subject, reply, head, body):
        """Whether the subject is JetStream's."""
        if subject.startswith(b"$JS.ACK."):
            _, _, stream, name, _, number, *_ = subject.decode().split(".")
            consumer = stream in self.streams and self.streams[stream].consumers.get(name)
            if consumer and self.has_leader:
                consumer.acknowledge(int(number), body)
                if reply and int(number):
                    self._server.send(reply)
            return bool(consumer)
        if subject.startswith(b"$JS.API."):
            if self.has_leader:
                self._answer(
                    reply, self._call, subject[8:].decode().split("."), json.loads(body or "{}"), reply
                )
            return True
        if subject.startswith(b"_INBOX."):
            return False
        for stream in self.streams.values():
            if any(matches(pattern, subject) for pattern in stream.subjects):
                if self.has_leader:
                    self._answer(reply, stream.store, subject, head, body)
                return True
        return False

    def _answer(self, reply, act, *args):
        try:
            answer = act(*args)
        except Refusal as refusal:
            answer = refusal.answer
        if answer and reply:
            self._server.send(reply, json.dumps(answer).encode())

    def _call(self, path, asked, reply):
        match path:
            case ["STREAM", "CREATE", name]:
                return self.streams.setdefault(name, Stream(asked)).info({})
            case ["STREAM", "INFO", name]:
                return self._stream(name).info(asked)
            case ["STREAM", "MSG", "GET", name]:
                return self._stream(name).get(asked)
            case ["STREAM", "MSG", "DELETE", name]:
                return self._stream(name).delete(asked)
            case ["CONSUMER", "DURABLE", "CREATE", stream, name]:
                new = Consumer(
                    self._server, self._loop, self._stream(stream), asked["config"], timestamp(time.time_ns())
                )
                return self._stream(stream).consumers.setdefault(name, new).info()
            case ["CONSUMER", "INFO", stream, name]:
                return self._consumer(stream, name).info()
            case ["CONSUMER", "MSG", "NEXT", stream, name]:
                return self._consumer(stream, name).pull(reply, asked)
        raise NotImplementedError(f"the model of JetStream lacks {'.'.join(path)}")

    def _stream(self, name):
        if name not in self.streams:
            raise Refusal(404, 10059, "stream not found")
        return self.streams[name]

    def _consumer(self, stream, name):
        if name not in self._stream(stream).consumers:
            raise Refusal(404, 10014, "consumer not found")
        return self.streams[stream].consumers[name]
