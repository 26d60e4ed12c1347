// Sends the playground's messages. Each has an id, so that one which is sent again runs once.

import { chat, element, keepingUp, plain, refresh, said, toEnd } from "./chat.js";
import { explain, fetchPage } from "./live.js";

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
    if (text.value === putBack.text) emptyBox();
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

function showRemove() {
  if (files) document.getElementById("no-files").hidden = !files.files.length;
}

// A message that may have arrived keeps its id, and has the box to itself until it has been sent again.
// One that was refused gets a new id, since it will be changed.
function returnToBox(message, why) {
  const chosen = new DataTransfer();
  for (const file of [...message.attachments.map(fileOf), ...(files?.files ?? [])]) chosen.items.add(file);
  if (files) files.files = chosen.files;
  putBack = message.mayHaveArrived ? { id: message.id, text: message.text, typedSince: text.value } : {};
  text.value = [message.text, message.mayHaveArrived ? "" : text.value].filter(Boolean).join("\n");
  explain(notice, why.replace(/^input\.attachments\[\d+\]: (.)/, (_, first) => first.toUpperCase()));
  showRemove();
}

function emptyBox() {
  form.reset();
  [text.value, putBack, notice.hidden] = [putBack.typedSince ?? "", {}, true];
  showRemove();
}

async function post(path, key, fields) {
  const headers = { "Idempotency-Key": key, "X-CSRF-Token": document.querySelector("meta[name=csrf-token]").content };
  try {
    const response = await fetch(path, { method: "POST", headers, body: JSON.stringify(fields) });
    return { status: response.status, ...(await response.json()) };
  } catch {
    return { error: { message: OFFLINE } };
  }
}

async function confirm(button) {
  const { run, park } = button.parentElement.dataset;
  button.ariaBusy = "true";
  const { output, error } = await post(`/v1/runs/${run}/resume`, park, { park_id: park, approve: button.value === "yes", as_customer: true });
  button.ariaBusy = null;
  if (error && !output) explain(notice, error.message);
}

async function giveFeedback(button) {
  const { dataset, elements } = button.form;
  button.ariaBusy = "true";
  const { error } = await post(`/v1/runs/${dataset.feedback}/feedback`, button.id, { score: Number(button.value), comment: elements.comment?.value || null });
  await refresh();
  button.ariaBusy = null;
  explain(notice, error?.message);
}

async function deliver(message) {
  const { id, text, attachments } = message;
  unanswered.set(id, message);
  keepingUp(drawUnanswered);
  const { status, output, error } = await post("/v1/turns", id, { ...JSON.parse(form.dataset.turn), text, attachments });
  if (isLeaving && !status) return;
  if (status === 200) await refresh();
  const isUnsure = !(status < 500) || error?.code === "timeout";
  message.mayHaveArrived = isUnsure || (message.mayHaveArrived && status !== 200);
  // The answer to a message can be another run's park, and then the message has no turn.
  const wasTaken = hasTurn(id) ? output || isUnsure : output && !output.parked;
  if (!wasTaken) returnToBox(message, error.message);
  unanswered.delete(id);
  keepingUp(drawUnanswered);
  const listed = (await fetchPage(location.href).catch(() => ({}))).page?.getElementById("conversations");
  if (listed) document.getElementById(listed.id).replaceWith(listed);
}

async function send(event) {
  event.preventDefault();
  const [words, chosen] = [text.value, [...(files?.files ?? [])]];
  if (!words.trim() && !chosen.length) return;
  if (chosen.reduce((sum, file) => sum + file.size, 0) > MAX_BYTES) return explain(notice, "The files are over 23 MiB together.");
  const mayHaveArrived = putBack.text === words;
  const id = mayHaveArrived ? putBack.id : crypto.getRandomValues(new Uint32Array(4)).join("-");
  if (!new URLSearchParams(location.search).has("session")) history.replaceState(null, "", form.dataset.address);
  emptyBox();
  try {
    deliver({ id, mayHaveArrived, text: words, attachments: await Promise.all(chosen.map(attachment)) });
    toEnd();
  } catch {
    returnToBox({ text: words, attachments: [] }, "A file can't be read. Choose the files again.");
  }
}

if (matchMedia("(width < 900px)").matches) document.getElementById("picker").open = false;
if (form) {
  form.addEventListener("submit", send);
  text.addEventListener("input", keepBox);
  chat.addEventListener("click", ({ target }) => target.matches("[data-run] > button") && confirm(target));
  chat.addEventListener("click", (event) => {
    if (!event.target.matches("[data-feedback] > button")) return;
    event.preventDefault();
    giveFeedback(event.target);
  });
  files?.addEventListener("change", showRemove);
  document.getElementById("no-files")?.addEventListener("click", () => ((files.value = ""), showRemove()));
  addEventListener("online", () => notice.textContent === OFFLINE && explain(notice, null));
  chat.addEventListener("drawn", drawUnanswered);
  addEventListener("beforeunload", () => (isLeaving = true));
  addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
  const [box, sent] = ["box", "sent"].map((name) => JSON.parse(sessionStorage.getItem(keyOf(name))));
  [text.value, putBack] = [box?.typed ?? text.value, box?.putBack ?? {}];
  for (const message of sent ?? []) if (!hasTurn(message.id)) deliver({ ...message, mayHaveArrived: true });
  drawUnanswered();
}
