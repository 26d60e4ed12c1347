"""A model of nats-server: its wire protocol and core publish and subscribe. `jetstream_model.py` has the streams.

`test_nats_model.py` runs one suite against this and against the real server.
"""

import asyncio
import json
from collections import defaultdict
from typing import NamedTuple

from tests.simulation.jetstream_model import JetStream, matches

_INFO = {"server_id": "model", "version": "2.9.10", "proto": 1, "headers": True, "max_payload": 2**20}


class Subscription(NamedTuple):
    client: "Client"
    sid: bytes
    subject: bytes
    queue: bytes


class NatsModel:
    def __init__(self, loop, rng):
        self._rng = rng
        self._subscriptions = defaultdict(dict)
        """By their subjects' first two tokens, which the model takes to have no wildcard."""
        self.jetstream = JetStream(self, loop, rng)

    def connect(self):
        return Client(self)

    def subscribe(self, subscription):
        self._subscriptions[_family(subscription.subject)][subscription] = None

    def unsubscribe(self, subscription):
        family = _family(subscription.subject)
        del self._subscriptions[family][subscription]
        if not self._subscriptions[family]:
            del self._subscriptions[family]

    def subscribers(self, subject):
        """Each plain subscriber, and one of each queue group."""
        found = [s for s in self._subscriptions.get(_family(subject), ()) if matches(s.subject, subject)]
        if not (groups := dict.fromkeys(s.queue for s in found if s.queue)):
            return found
        chosen = [self._rng.choice([s for s in found if s.queue == queue]) for queue in groups]
        return [s for s in found if not s.queue] + chosen

    def send(self, to, body=b"", head=b"", reply=b"", subject=None):
        """Whether anyone is subscribed. A stream's message goes `to` an inbox, but bears its own `subject`."""
        for subscription in (subscribers := self.subscribers(to)):
            subscription.client.deliver(subscription.sid, subject or to, reply, head, body)
        return bool(subscribers)

    def publish(self, subject, reply, head, body):
        heard = self.send(subject, body, head, reply)
        if not self.jetstream.receive(subject, reply, head, body) and not heard and reply:
            self.send(reply, head=b"NATS/1.0 503\r\n\r\n")


def _family(subject):
    return tuple(subject.split(b".", 2)[:2])


class Client(asyncio.Protocol):
    """The server's side of one connection."""

    def __init__(self, server):
        self._server, self._unread, self._subscriptions = server, b"", {}

    def connection_made(self, transport):
        self._write = transport.write
        self._write(b"INFO %b\r\n" % json.dumps(_INFO).encode())

    def connection_lost(self, error):
        while self._subscriptions:
            self._server.unsubscribe(self._subscriptions.popitem()[1])

    def deliver(self, sid, subject, reply, head, body):
        about = b"%b %b %b" % (subject, sid, reply) if reply else b"%b %b" % (subject, sid)
        if head:
            self._write(b"HMSG %b %d %d\r\n%b%b\r\n" % (about, len(head), len(head) + len(body), head, body))
        else:
            self._write(b"MSG %b %d\r\n%b\r\n" % (about, len(body), body))

    def data_received(self, data):
        data, start = self._unread + data, 0
        while (line_end := data.find(b"\r\n", start)) >= 0:
            verb, *args = data[start:line_end].split()
            begin = line_end + 2
            if verb not in (b"PUB", b"HPUB"):
                self._obey(verb, args)
                start = begin
                continue
            if (end := begin + int(args.pop())) + 2 > len(data):
                break
            middle = begin + int(args.pop()) if verb == b"HPUB" else begin
            self._server.publish(args[0], b"".join(args[1:]), data[begin:middle], data[middle:end])
            start = end + 2
        self._unread = data[start:]

    def _obey(self, verb, args):
        if verb == b"PING":
            self._write(b"PONG\r\n")
        elif verb == b"SUB":
            subject, *queue, sid = args
            self._subscriptions[sid] = Subscription(self, sid, subject, b"".join(queue))
            self._server.subscribe(self._subscriptions[sid])
        elif verb == b"UNSUB" and args[0] in self._subscriptions:
            self._server.unsubscribe(self._subscriptions.pop(args[0]))
