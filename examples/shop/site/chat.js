// The chat is drawn from the conversation's events alone. They begin with its past, so a reload needs no code.

const [log, text, trouble] = ["log", "text", "trouble"].map((id) => document.getElementById(id));
const session = (localStorage.chat ??= crypto.randomUUID());
const turns = new Map();
const NOTES = {
  find_order: ({ total }) => `Found your order, of ${total}.`,
  refund: ({ refunded }) => `Refunded ${refunded}.`,
  change_address: ({ address }) => `It will go to ${address}.`,
  "person.took_over": () => "One of our team has joined.",
  "person.handed_back": () => "Our assistant is back.",
};

async function call(path, { headers, ...options } = {}) {
  const { url, token } = await (await fetch("/chat-access")).json();
  const response = await fetch(url + path, { ...options, headers: { Authorization: `Bearer ${token}`, ...headers } });
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

function add(turn, className, textContent) {
  return turn.view.appendChild(Object.assign(document.createElement("p"), { className, textContent }));
}

function askToConfirm(turn, runId, park) {
  const question = add(turn, "status", `Send it to ${park.calls[0].args.address}?\n`);
  for (const [textContent, approve] of [["Confirm", true], ["No, thanks", false]]) {
    const body = JSON.stringify({ park_id: park.id, approve });
    const onclick = () => call(`/v1/runs/${runId}/resume`, { method: "POST", body }).catch(({ message }) => (trouble.textContent = message));
    question.append(Object.assign(document.createElement("button"), { textContent, onclick }));
  }
}

function draw(type, event) {
  const runId = event.run_id ?? event.output.run_id;
  if (!turns.has(runId)) turns.set(runId, { view: log.appendChild(document.createElement("div")) });
  const turn = turns.get(runId);
  turn.view.querySelectorAll(".status").forEach((status) => status.remove());
  if (type === "input.message") add(turn, "user", event.text);
  if (type === "model.delta") (turn.writing ??= add(turn, "agent", "")).append(event.text);
  if (type === "model.started" || type === "response") turn.writing?.remove(); // That answer was abandoned.
  if (type !== "model.delta") turn.writing = null;
  if (type === "tool.completed" && event.name in NOTES) add(turn, "note", event.ok ? NOTES[event.name](event.result) : "That wasn't done.");
  if (type === "person.said") add(turn, "agent person", event.text);
  if (type in NOTES) add(turn, "note", NOTES[type]());
  if (type === "response") {
    const { reply, parked } = event.output;
    if (reply && reply !== turn.view.lastChild?.textContent) add(turn, "agent", reply);
    if (parked?.calls?.[0].approval?.by === "customer") askToConfirm(turn, runId, parked);
    else if (!reply && event.error && event.error.code !== "cancelled") add(turn, parked ? "status" : "note", event.error.message);
  } else if (type !== "model.delta") {
    add(turn, "status", "…");
  }
  log.scrollTop = log.scrollHeight;
}

// EventSource can't send a token, so this reads the stream itself.
async function follow(headers = {}) {
  try {
    const response = await call(`/v1/conversation/events?session=${session}`, { headers });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", read; !(read = await reader.read()).done; ) {
      const blocks = (rest + read.value).split("\n\n");
      rest = blocks.pop();
      for (const block of blocks.filter((block) => !block.startsWith(":"))) {
        const { event, data, id } = Object.fromEntries(block.split("\n").map((line) => line.split(/: (.*)/s)));
        draw(event, JSON.parse(data));
        headers = { "Last-Event-ID": id };
      }
    }
  } catch (error) {
    console.warn(error);
  }
  setTimeout(follow, 1000, headers);
}

// A message keeps its id until it has been answered, so that sending it again runs nothing twice.
let unanswered = {};

document.querySelector("form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const message = unanswered.text === text.value ? unanswered : { text: text.value, id: crypto.randomUUID() };
  [text.value, trouble.textContent, unanswered] = ["", "", {}];
  try {
    const body = JSON.stringify({ agent: document.getElementById("topic").value, session, text: message.text });
    const { output, error } = await (await call("/v1/turns", { method: "POST", body, headers: { "Idempotency-Key": message.id } })).json();
    if (!output) throw new Error(error.message);
  } catch (error) {
    [text.value, trouble.textContent, unanswered] = [message.text, error instanceof TypeError ? "That wasn't sent. Please try again." : error.message, message];
  }
});

document.getElementById("anew").addEventListener("click", () => {
  localStorage.removeItem("chat");
  location.reload();
});

follow();
