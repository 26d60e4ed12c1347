// Sends each message to /v1/turns, and shows the turn's live events.

import { adopt, fetchPage } from "./live.js";
import { steadily } from "./steady.js";

const MAX_BYTES = 23 * 2 ** 20; // As base64, that is the most that the route takes.
const [form, chat, text, files] = ["compose", "chat", "text", "files"].map((id) => document.getElementById(id));

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// Makes visible the characters that could reorder the text around them, as the server does.
function plain(value) {
  return value.replace(/[\u202a-\u202e\u2066-\u2069]/g, (found) => `\\u${found.charCodeAt(0).toString(16)}`);
}

function said(who, words, ...chips) {
  const paragraph = Object.assign(element("p", "", plain(words)), { dir: "auto" });
  return element("div", `said ${who}`, paragraph, ...chips.map((name) => element("span", "chip", plain(name))));
}

function toEnd() {
  chat.scrollTop = chat.scrollHeight;
}

// Keeps the conversation's end in view, unless the reader has scrolled away.
function keepingUp(change) {
  const atEnd = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 80;
  steadily(change, () => atEnd && toEnd());
}

class Turn {
  constructor() {
    this.loading = element("p", "loading", "Waiting for a replica…");
    this.view = element("div", "turn", this.loading);
    this.calls = new Map();
    this.bubble = null;
    chat.append(this.view);
  }

  add(part) {
    this.loading.before(part);
    return part;
  }

  onEvent(event) {
    const who = event.agent || form.dataset.agent;
    if (event.type === "model.delta") {
      (this.bubble ??= this.add(said("agent", ""))).firstChild.append(plain(event.text));
    } else if (event.type === "model.started") {
      this.bubble?.remove(); // A second attempt takes back the first one's text.
      this.bubble = null;
      this.loading.textContent = `${who} is thinking…`;
    } else if (event.type === "tool.started") {
      this.bubble = null;
      this.loading.textContent = `${who} is calling ${event.name}…`;
      this.call(event);
    } else if (event.type === "tool.completed") {
      this.bubble = null;
      this.call(event).classList.add(event.ok ? "good" : "bad");
    }
  }

  call({ call_id, name, agent, parent_call_id }) {
    if (!this.calls.has(call_id)) {
      const summary = element("summary", "", element("b", "", name), agent ? ` by ${agent}` : "");
      this.calls.set(call_id, this.add(element("details", `call ${parent_call_id ? "nested" : ""}`, summary)));
    }
    return this.calls.get(call_id);
  }

  onResponse({ output, error }, card) {
    for (const entry of output?.trail?.filter(({ kind }) => kind === "tool_call") ?? []) {
      const shown = JSON.stringify({ arguments: entry.args, result: entry.result }, null, 2);
      this.call(entry).append(element("pre", "", plain(shown)));
    }
    this.bubble?.remove();
    if (output?.reply) this.add(said("agent", output.reply, ...new Set(output.sources?.map(({ source }) => source))));
    if (output?.reply_truncated) this.add(element("p", "notice warn", "The reply was cut off by the token limit."));
    if (output?.terminated_by === "conversation_ended") this.add(element("p", "divider", "The agent ended the conversation"));
    if (card) this.add(card);
    else if (error) this.add(element("p", `notice ${output?.parked ? "warn" : "bad"}`, `${error.message} (${error.code})`));
    if (output?.usage && !card) this.add(footer(output));
    this.loading.remove();
  }
}

function footer({ run_id, agent, usage }) {
  const cost = usage.cost_usd == null ? "cost unknown" : `${usage.cost_partial ? "at least " : ""}$${usage.cost_usd.toFixed(4)}`;
  const facts = [agent, `${usage.tokens_in + usage.tokens_out} tokens`, cost];
  const line = element("p", "meta", ...facts.filter(Boolean).map((fact) => element("span", "", fact)));
  if ("readsRuns" in form.dataset) line.append(Object.assign(element("a", "", "See the run"), { href: `/runs/${run_id}` }));
  return line;
}

async function cardFor(runId) {
  if (!("readsRuns" in form.dataset)) return null;
  const { page } = await fetchPage(`/inbox/${runId}`).catch(() => ({}));
  const part = page?.getElementById(`item-${runId}`);
  if (!part) return null;
  document.getElementById(part.id)?.remove();
  if ("live" in part.dataset) part.dataset.live = `/inbox/${runId}`;
  part.classList.add("embedded");
  return adopt(part);
}

async function attachment(file) {
  const address = await new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
  return { name: file.name, media_type: file.type || "application/octet-stream", data: address.split(",")[1] ?? "" };
}

// The trail is only shown, so its numbers keep the digits that they came with.
function parse(text) {
  const found = JSON.parse(text);
  const asWritten = (_, value, context) => (typeof value === "number" ? JSON.rawJSON(context.source) : value);
  if (found.output?.trail && JSON.rawJSON) found.output.trail = JSON.parse(text, asWritten).output.trail;
  return found;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
    const blocks = (rest + chunk.value).split("\n\n");
    rest = blocks.pop();
    for (const [name, data] of blocks.map((block) => block.split("\n"))) {
      if (data) yield [name.slice("event: ".length), parse(data.slice("data: ".length))];
    }
  }
}

async function ask(turn, words, chosen) {
  if (chosen.reduce((sum, file) => sum + file.size, 0) > MAX_BYTES) {
    return { error: { code: "too_large", message: "The files are over 23 MiB together." } };
  }
  const { agent, tenant, session } = form.dataset;
  const attachments = await Promise.all(chosen.map(attachment));
  const response = await fetch("/v1/turns", {
    method: "POST",
    headers: { Accept: "text/event-stream", "X-CSRF-Token": document.querySelector("meta[name=csrf-token]").content },
    body: JSON.stringify({ agent, tenant, session, text: words, attachments }),
  });
  if (!response.ok) return response.json();
  for await (const [name, data] of events(response)) {
    if (name === "response") return data;
    keepingUp(() => turn.onEvent(data));
  }
  throw new Error("the stream ended early");
}

async function send(event) {
  event.preventDefault();
  const [words, chosen] = [text.value, [...(files?.files ?? [])]];
  if (!words.trim() && !chosen.length) return;
  const { agent, tenant, session } = form.dataset;
  history.replaceState(null, "", `?${new URLSearchParams({ agent, tenant, session })}`);
  form.reset();
  chat.querySelector(".empty")?.remove();
  chat.append(said("user", words, ...chosen.map(({ name }) => name)));
  const turn = new Turn();
  toEnd();
  const lost = { code: "disconnected", message: "The connection was lost. The turn may go on: reload the page to see." };
  const response = await ask(turn, words, chosen).catch(() => ({ error: lost }));
  if (!response.output && response.error.code !== lost.code && !text.value) text.value = words;
  const card = response.output?.parked && (await cardFor(response.output.run_id));
  steadily(() => turn.onResponse(response, card), toEnd);
}

if (form) {
  form.addEventListener("submit", send);
  text.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  document.querySelector(".agents [aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
  const parked = document.getElementById("parked");
  const card = parked && (await cardFor(parked.dataset.run));
  if (card) parked.replaceWith(card);
  toEnd();
}
