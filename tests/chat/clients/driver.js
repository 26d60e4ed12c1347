// Runs each line of input, which is a JavaScript expression in JSON, and prints its value as a line of JSON.

import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";
import * as ai from "ai";

// `useChat` is this class, with its state kept in React's.
class Chat extends ai.AbstractChat {
  constructor({ messages = [], api, token, body, ...options }) {
    const state = {
      status: "ready",
      messages,
      snapshot: (value) => structuredClone(value),
      pushMessage: (message) => (state.messages = [...state.messages, message]),
      popMessage: () => (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (place, message) => (state.messages = state.messages.map((old, n) => (n === place ? structuredClone(message) : old))),
    };
    const headers = { Authorization: `Bearer ${token}` };
    super({ ...options, state, transport: new ai.DefaultChatTransport({ api, headers, body }) });
  }
}

class Agent extends HttpAgent {
  constructor({ api, token, id, messages }) {
    super({ url: api, threadId: id, initialMessages: messages, headers: { Authorization: `Bearer ${token}` } });
  }

  // Gives the run's events.
  async go(parameters) {
    const events = [];
    await this.runAgent(parameters, { onEvent: ({ event }) => void events.push(event) });
    return events;
  }
}

Object.assign(globalThis, { ai, Chat, Agent });
console.error = () => {};
for await (const line of createInterface({ input: process.stdin })) {
  const outcome = await (async () => ({ value: await (0, eval)(JSON.parse(line)) }))().catch((error) => ({ error: error.message }));
  console.log(JSON.stringify(outcome));
}
