// Sends the playground's messages. Each has an id, so that one which is sent again runs once.

import { chat, element, keepingUp, plain, refresh, said, toEnd } from "./chat.js";
import { fetchPage } from "./live.js";

const MAX_BYTES = 23 * 2 ** 20; // As base64, that is the most that the route takes.
const OFFLINE = "The console can't be reached. It is safe to send the message again.";
const [form, text, files, notice] = ["compose", "text", "files", "unsent"].map((id) => document.getElementById(id));
const unanswered = new Map(); // The messages that have no turn on the page yet, by id
let putBack = {}; // The message that is in the box again, with the id that it must keep
let isLeaving = false;

const hasTurn = (id) => chat.querySelector(`.turn[data-message="${id}"]`);
const keyOf = (name) => `${name} ${chat.dataset.events}`;

// This tab keeps what it has sent and typed, for a reload. Large files may not fit.
function keep(name, value) {
  sessionStorage.removeItem(keyOf(name));
  try {
    sessionStorage.setItem(keyOf(name), JSON.stringify(value));
  } catch {}
}

const keepBox = () => keep("box", { typed: text.value, putBack });

function drawUnanswered() {
  for (const id of unanswered.keys()) if (hasTurn(id)) unanswered.delete(id);
  if (hasTurn(putBack.id)) { // It had arrived after all.
    if (text.value === putBack.text) form.reset();
    [putBack, notice.hidden] = [{}, true];
  }
  const drawn = [...unanswered.values()].map(({ text, attachments }) => {
    const bubble = said("user", text);
    bubble.append(...attachments.map(({ name }) => element("span", "chip", plain(name))));
    return element("div", "turn", bubble, element("p", "loading", "Waiting for a replica…"));
  });
  document.getElementById("unanswered").replaceChildren(...drawn);
  keepBox();
  keep("sent", [...unanswered.values()]);
}

async function attachment(file) {
  const address = await new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
  return { name: file.name, media_type: file.type || "application/octet-stream", data: address.split(",")[1] ?? "" };
}

function fileOf({ name, media_type, data }) {
  return new File([Uint8Array.from(atob(data), (char) => char.charCodeAt(0))], name, { type: media_type });
}

function say(words) {
  Object.assign(notice, { textContent: words, hidden: false });
}

// A message that may have arrived keeps its id. One that was refused gets a new id, since it will be changed.
function returnToBox(message, mayHaveArrived, why) {
  const chosen = new DataTransfer();
  for (const file of [...message.attachments.map(fileOf), ...(files?.files ?? [])]) chosen.items.add(file);
  if (files) files.files = chosen.files;
  text.value = [message.text, text.value].filter(Boolean).join("\n");
  putBack = mayHaveArrived ? { id: message.id, text: message.text } : {};
  say(why);
}

async function deliver(message) {
  const { id, ...given } = message;
  unanswered.set(id, message);
  keepingUp(drawUnanswered);
  const headers = { "Idempotency-Key": id, "X-CSRF-Token": document.querySelector("meta[name=csrf-token]").content };
  const body = JSON.stringify({ ...JSON.parse(form.dataset.turn), ...given });
  const response = await fetch("/v1/turns", { method: "POST", headers, body }).catch(() => null);
  const { output, error } = (await response?.json().catch(() => null)) ?? { error: { message: OFFLINE } };
  if (isLeaving && !response) return;
  if (response?.ok) await refresh();
  const mayHaveArrived = !response || response.status >= 500 || error?.code === "timeout";
  // The answer to a message can be another run's park, and then the message has no turn.
  const wasTaken = hasTurn(id) ? output || mayHaveArrived : output && !output.parked;
  if (!wasTaken) returnToBox(message, mayHaveArrived, error.message);
  unanswered.delete(id);
  keepingUp(drawUnanswered);
  const { page } = await fetchPage(location.href).catch(() => ({}));
  const listed = page?.getElementById("conversations");
  if (listed) document.getElementById(listed.id).replaceWith(listed);
}

async function send(event) {
  event.preventDefault();
  const [words, chosen] = [text.value, [...(files?.files ?? [])]];
  if (!words.trim() && !chosen.length) return;
  if (chosen.reduce((sum, file) => sum + file.size, 0) > MAX_BYTES) return say("The files are over 23 MiB together.");
  const id = putBack.text === words ? putBack.id : crypto.getRandomValues(new Uint32Array(4)).join("-");
  if (!new URLSearchParams(location.search).has("session")) history.replaceState(null, "", form.dataset.address);
  [putBack, notice.hidden] = [{}, true];
  form.reset();
  try {
    deliver({ id, text: words, attachments: await Promise.all(chosen.map(attachment)) });
    toEnd();
  } catch {
    returnToBox({ text: words, attachments: [] }, false, "A file can't be read. Choose the files again.");
  }
}

if (matchMedia("(width < 900px)").matches) document.getElementById("picker").open = false;
if (form) {
  form.addEventListener("submit", send);
  text.addEventListener("input", keepBox);
  text.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  chat.addEventListener("drawn", drawUnanswered);
  addEventListener("beforeunload", () => (isLeaving = true));
  addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
  const [box, sent] = ["box", "sent"].map((name) => JSON.parse(sessionStorage.getItem(keyOf(name))));
  [text.value, putBack] = [box?.typed ?? text.value, box?.putBack ?? {}];
  for (const message of sent ?? []) if (!hasTurn(message.id)) deliver(message);
  drawUnanswered();
}
