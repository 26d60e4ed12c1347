"""A model of a JetStream pull consumer on a work queue: pulls, acks, delays, redelivery, and forgetting."""

import json
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

_REMEMBERED_CHANGES = 2000


class Unacked(NamedTuple):
    deliveries: int
    due: float
    """When it is to be delivered again."""


@dataclass(eq=False)
class Pull:
    inbox: bytes
    wanted: int


class Consumer:
    def __init__(self, server, loop, stream, config, created):
        self._server, self._loop, self._stream = server, loop, stream
        self._config = {name: value for name, value in config.items() if value is not None}
        self._created, self._ack_wait = created, config["ack_wait"] / 1e9
        self._last_delivered = self._deliveries = 0
        self._unacked, self._overdue, self._pulls = {}, set(), deque()
        self._changes = deque(maxlen=_REMEMBERED_CHANGES)
        """For `forget`: when each happened, the message's number, its state before, and the message."""
        self._redelivering_from = 0

    def info(self):
        self._pulls = deque(pull for pull in self._pulls if self._server.subscribers(pull.inbox))
        floor = min(self._unacked) - 1 if self._unacked else self._last_delivered
        return {
            "stream_name": self._stream.name,
            "name": self._config["durable_name"],
            "created": self._created,
            "config": self._config,
            "delivered": {"consumer_seq": self._deliveries, "stream_seq": self._last_delivered},
            "ack_floor": {"consumer_seq": 0, "stream_seq": floor},
            "num_ack_pending": len(self._unacked),
            "num_redelivered": sum(state.deliveries > 1 for state in self._unacked.values()),
            "num_waiting": len(self._pulls),
            "num_pending": self._stream.last - self._last_delivered,
        }

    def pull(self, inbox, asked):
        self._pulls.append(pull := Pull(inbox, asked["batch"]))
        self._loop.call_later(asked["expires"] / 1e9, self._expire, pull)
        if period := asked.get("idle_heartbeat", 0) / 1e9:
            self._loop.call_later(period, self._heartbeat, pull, period)
        self.serve()

    def _expire(self, pull):
        if pull in self._pulls:
            self._pulls.remove(pull)
            head = b"NATS/1.0 408 Request Timeout\r\nNats-Pending-Messages: %d\r\n\r\n" % pull.wanted
            self._server.send(pull.inbox, head=head)

    def _heartbeat(self, pull, period):
        if pull in self._pulls:
            self._server.send(pull.inbox, head=b"NATS/1.0 100 Idle Heartbeat\r\n\r\n")
            self._loop.call_later(period, self._heartbeat, pull, period)

    def serve(self):
        """Redeliveries go first, and pulls take turns."""
        while self._pulls and (self._overdue or self._last_delivered < self._stream.last):
            if not self._server.subscribers((pull := self._pulls.popleft()).inbox):
                continue
            if self._overdue:
                number = min(self._overdue)
            else:
                number = self._last_delivered = self._last_delivered + 1
            pull.wanted -= self._deliver(number, pull.inbox)
            if pull.wanted:
                self._pulls.append(pull)

    def _deliver(self, number, inbox):
        """False if the stream has lost the message. nats-server 2.9 then goes on trying to redeliver it."""
        count = self._unacked[number].deliveries + 1 if number in self._unacked else 1
        self._overdue.discard(number)
        self._change(number, Unacked(count, self._loop.time() + self._ack_wait))
        if message := self._stream.messages.get(number):
            self._deliveries += 1
            tokens = (self._stream.name, self._config["durable_name"], count, number, self._deliveries)
            pending = self._stream.last - self._last_delivered
            ack_subject = ".".join(map(str, ("$JS.ACK", *tokens, message.nanoseconds, pending))).encode()
            self._server.send(inbox, message.body, message.head, ack_subject, message.subject)
        return bool(message)

    def acknowledge(self, number, word):
        """Nothing is fenced: a stale holder's word counts as the latest holder's does."""
        if not (state := self._unacked.get(number)):
            return
        if word in (b"", b"+ACK"):
            self._change(number, None)
            self._overdue.discard(number)
            self._stream.messages.pop(number, None)
        elif word == b"+WPI":  # This also replaces the delay of a nak.
            self._change(number, state._replace(due=self._loop.time() + self._ack_wait))
        else:
            self._overdue.discard(number)
            delay = json.loads(word.removeprefix(b"-NAK") or b"{}").get("delay", 0) / 1e9
            self._change(number, state._replace(due=self._loop.time() + delay))

    def _change(self, number, state):
        self._changes.append(
            (self._loop.time(), number, self._unacked.get(number), self._stream.messages.get(number))
        )
        self._set(number, state)

    def _set(self, number, state):
        if state:
            self._unacked[number] = state
            self._loop.call_at(max(state.due, self._redelivering_from), self._fall_due, number, state)
        else:
            del self._unacked[number]

    def _fall_due(self, number, state):
        if self._unacked.get(number) is state:
            self._overdue.add(number)
            self.serve()

    def stop(self):
        """The server has gone, or is no longer the leader. The pulls are dropped with no word."""
        self._pulls.clear()

    def forget(self, seconds, *, acked_messages_return):
        """Lose the last deliveries, acks and naks, as a server does that is killed before it has saved them."""
        while self._changes and self._changes[-1][0] > self._loop.time() - seconds:
            _, number, before, message = self._changes.pop()
            if message and acked_messages_return and number not in self._stream.messages:
                self._stream.restore(number, message)
            self._set(number, before or Unacked(0, 0))
        self._changes.clear()

    def start(self, pause):
        """A server that has just started, or become the leader, may take `ack_wait` to begin redelivering."""
        self._redelivering_from, self._overdue = self._loop.time() + pause * self._ack_wait, set()
        for number, state in self._unacked.items():
            self._set(number, Unacked(*state))
