// Keeps a conversation up to date. The server draws every turn, so a live page and a reloaded one are the same.
// The session's events say when to fetch the turns again, and bring the text of the answer that is being written.

import { adopt, fetchPage, replace } from "./live.js";
import { steadily } from "./steady.js";

const RETRY_MS = 2000;
const CHANGES = ["input.message", "turn.started", "model.completed", "tool.started", "tool.completed", "response"];
export const chat = document.getElementById("chat");
const answers = new Map(); // By run: how many answers are complete, and the number and text of the latest
let source, lastEventId, refreshing, isStale;

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// Makes visible the characters that could reorder the text around them, as the server does.
export function plain(value) {
  return value.replace(/[\u202a-\u202e\u2066-\u2069]/g, (found) => `\\u${found.charCodeAt(0).toString(16)}`);
}

export function said(who, words) {
  return element("div", `said ${who}`, Object.assign(element("p", "", plain(words)), { dir: "auto" }));
}

export function toEnd() {
  chat.scrollTop = chat.scrollHeight;
}

// Keeps the conversation's end in view, unless the reader has scrolled away.
export function keepingUp(change) {
  const height = chat.scrollHeight;
  const atEnd = height - chat.scrollTop - chat.clientHeight < 80;
  steadily(change, () => atEnd && chat.scrollHeight !== height && toEnd());
}

function drawAnswers() {
  for (const turn of chat.querySelectorAll(".turn[data-state=running]")) {
    const { number, text } = answers.get(turn.id.slice("turn-".length)) ?? {};
    turn.querySelector(".writing")?.remove();
    if (text && number > turn.dataset.answers) turn.querySelector(".loading").before(said("agent writing", text));
  }
}

function drawTurns(fresh) {
  const turns = document.getElementById("turns");
  for (const name of ["data-has-earlier", "data-with-human"]) turns.toggleAttribute(name, fresh.hasAttribute(name));
  const hadFocus = turns.contains(document.activeElement);
  const wanted = [...fresh.children];
  for (const old of [...turns.children]) if (!wanted.some(({ id }) => id === old.id)) old.remove();
  for (const [place, turn] of wanted.entries()) {
    const old = document.getElementById(turn.id);
    if (old) replace(old, turn);
    else turns.insertBefore(adopt(turn), turns.children[place] ?? null);
  }
  if (hadFocus && !turns.contains(document.activeElement)) chat.focus({ preventScroll: true });
  drawAnswers();
  chat.dispatchEvent(new Event("drawn"));
}

// Resolves once the page has turns that were read after this call.
export function refresh() {
  isStale = true;
  return (refreshing ??= (async () => {
    while (isStale) {
      isStale = false;
      const { page, status } = await fetchPage(chat.dataset.turns).catch(() => ({}));
      if (status === 200) keepingUp(() => drawTurns(page.getElementById("turns")));
      else if (!(status < 500)) isStale = await new Promise((done) => setTimeout(done, RETRY_MS, true));
    }
    refreshing = null;
  })());
}

function hear({ type, data, lastEventId: id }) {
  lastEventId = id;
  const event = JSON.parse(data);
  if (!answers.has(event.run_id)) answers.set(event.run_id, { complete: 0 });
  const answer = answers.get(event.run_id);
  if (type === "model.started") Object.assign(answer, { number: answer.complete + 1, text: "" });
  if (type === "model.delta") answer.text += event.text;
  if (type === "model.completed") answer.complete++;
  if (CHANGES.includes(type)) refresh();
  else keepingUp(drawAnswers);
}

// A browser has only six connections to a host, so a hidden tab gives its stream up.
function listen() {
  source?.close();
  if (document.hidden) return;
  source = new EventSource(`${chat.dataset.events}&after=${lastEventId}`);
  for (const type of [...CHANGES, "model.started", "model.delta"]) source.addEventListener(type, hear);
  source.onopen = refresh;
  source.onerror = ({ target }) => target.readyState === EventSource.CLOSED && setTimeout(listen, RETRY_MS);
}

if (chat) {
  lastEventId = document.getElementById("turns").dataset.after;
  document.addEventListener("visibilitychange", listen);
  listen();
  toEnd();
  const text = document.getElementById("text");
  if (matchMedia("(pointer: fine)").matches) text?.focus();
  text?.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    text.form.querySelector("button").click();
  });
}
