// Keeps the parts of a page that have `data-live` up to date, and sends decisions without leaving the page.
// The server renders everything: this only fetches a page again and takes the parts with the same ids.

import { restoreDraft } from "./drafts.js";
import { ifNothingMoves, steadily } from "./steady.js";

const GONE_MS = 4000;
const UNREACHABLE = "The console can't be reached.";
const SIGNED_OUT = "You are signed out.";
const sources = new WeakMap(); // Each part's markup as it was served
let decisions = 0; // Changes when one is sent or answered, so that a page from before that is dropped

export async function fetchPage(url, options = {}) {
  const signal = AbortSignal.timeout(30_000);
  const response = await fetch(url, { ...options, signal, headers: { "Aw-Script": "1" } });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const problem = page.getElementById("problem")?.textContent ?? `The console answered ${response.status}.`;
  return { page, status: response.status, problem };
}

// Shows a problem in a notice. Someone who has been signed out gets a way back.
export function explain(notice, problem) {
  Object.assign(notice, { textContent: problem ?? "", hidden: !problem });
  const href = `/sign-in?${new URLSearchParams({ next: location.pathname + location.search })}`;
  if (problem?.startsWith(SIGNED_OUT)) notice.append(" ", Object.assign(document.createElement("a"), { href, textContent: "Sign in again" }));
}

export function adopt(part) {
  for (const each of [part, ...part.querySelectorAll("[data-live], [data-key], [data-fresh], .turn")]) {
    sources.set(each, each.outerHTML);
  }
  showTimes(part);
  [part, ...part.querySelectorAll(".card")].filter((each) => each.matches(".card")).forEach(showSent);
  part.querySelectorAll("[data-decision]").forEach(restoreDraft);
  return part;
}

// The server keeps no state, so only this tab knows of a decision that is stored and not yet taken.
function showSent(card) {
  const key = `sent ${card.dataset.park}`;
  if ("sent" in card.dataset) sessionStorage.setItem(key, "1");
  else if (sessionStorage.getItem(key)) card.querySelector(".sent")?.removeAttribute("hidden");
}

function showTimes(part) {
  const relative = new Intl.RelativeTimeFormat("en");
  for (const time of part.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    const seconds = (date - Date.now()) / 1000;
    const [size, unit] = [[86400, "day"], [3600, "hour"], [60, "minute"]].find(([size]) => Math.abs(seconds) >= size) ?? [];
    time.title = date.toLocaleString(undefined, { dateStyle: "medium", timeStyle: "long" });
    const words = unit ? relative.format(Math.round(seconds / size), unit) : seconds > 5 ? "in under a minute" : "just now";
    const text = "relative" in time.dataset ? words : time.title;
    if (time.textContent !== text) time.textContent = text;
  }
}

// A card keeps its height, so that the cards below it stay where they are. `tidy` gives the room back.
function swap(old, fresh) {
  const height = old.getBoundingClientRect().height;
  old.replaceWith(adopt(fresh));
  if (fresh.matches(".card")) fresh.style.minHeight = `${height}px`;
}

// Replacing a part keeps what the reader has opened, ticked or focused in it.
export function replace(old, fresh) {
  if (sources.get(old) === fresh.outerHTML) return;
  const focused = old.contains(document.activeElement) && document.activeElement.id;
  const kept = [...old.querySelectorAll("details[id][open], input[id]:checked")].map(({ id }) => id);
  swap(old, fresh);
  for (const each of kept.map((id) => document.getElementById(id))) each?.toggleAttribute(each.matches("input") ? "checked" : "open", true);
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

// A card's form is left alone while its park is the same. A later park's form is shown only when the reader asks.
function updateCard(old, fresh) {
  if (old.dataset.park !== fresh.dataset.park && [old, fresh].every((card) => card.querySelector("[data-decision]"))) return offer(old, fresh);
  if (!old.dataset.park || old.dataset.park !== fresh.dataset.park || old.matches(".gone")) return replace(old, fresh);
  const [was, now] = [old, fresh].map((card) => [...card.querySelectorAll("[data-fresh]")]);
  if (was.length === now.length) was.forEach((part, place) => replace(part, now[place]));
  else if (now.length && was.length) replace(old, fresh); // One of its calls has had all its approvals.
}

function updateList(list, fresh) {
  const wanted = new Map([...fresh.children].map((item) => [item.dataset.key, item]));
  for (const old of [...list.children]) {
    const now = wanted.get(old.dataset.key);
    wanted.delete(old.dataset.key);
    if (now && !old.matches(".settled")) updateCard(old, now);
    else if (!old.matches(".card")) old.remove();
    else if (old.matches(".settled")) follow(old);
    else if (!old.matches(".gone")) lookUp(old);
  }
  for (const item of wanted.values()) {
    if (item.matches(".card") || !list.children.length) list.append(adopt(item));
  }
}

// Removes the cards that have gone, and shrinks the decided ones, unless another card's button would move on the screen.
// A card that the reader has begun on stays, to say who decided first.
function tidy() {
  for (const card of document.querySelectorAll("[data-keyed] > .gone:not(.touched)")) {
    if (Date.now() < card.dataset.goneAt || card.querySelector(".moved:not([hidden])")) continue;
    if (ifNothingMoves(() => (card.hidden = true), () => (card.hidden = false))) card.remove();
  }
  for (const card of document.querySelectorAll(".card[style*=min-height]")) {
    const [{ top, bottom }, room] = [card.getBoundingClientRect(), card.style.minHeight];
    if (top < 0 && bottom > 0) continue; // Its text would leave the screen.
    ifNothingMoves(() => (card.style.minHeight = ""), () => (card.style.minHeight = room));
  }
}

function offer(old, fresh) {
  if (!old.matches(".gone")) markGone(old);
  const notice = old.querySelector(".moved");
  notice.hidden = false;
  notice.querySelector("button").onclick = () => show(old, fresh);
}

function show(old, fresh) {
  steadily(() => swap(old, fresh), () => fresh.querySelector("h2").focus());
}

async function showNext(form) {
  const { page } = await fetchPage(form.action).catch(() => ({}));
  const fresh = page?.querySelector(".card");
  if (fresh) show(form.closest(".card"), fresh);
  else form.submit();
}

// Gives the run's card as it is now. With a park's id, that is the card of the decision on that park.
async function fetchCard(card, park) {
  const { page, status } = await fetchPage(`/inbox/${card.dataset.key}?after=${park}`).catch(() => ({}));
  return { fresh: page?.querySelector(".card"), status };
}

// A card that has left this page of the list may still be waiting, on another.
async function lookUp(card) {
  const { fresh, status } = await fetchCard(card, "");
  if (!card.isConnected || card.matches(".gone") || card.querySelector("[aria-busy]")) return;
  if (fresh?.querySelector("[data-decision]")) steadily(() => updateCard(card, fresh));
  else if (fresh || status === 404) steadily(() => markGone(card));
}

async function markGone(card) {
  card.classList.add("gone");
  card.dataset.goneAt = Date.now() + GONE_MS;
  card.querySelector(".badge").textContent = "No longer waiting";
  for (const control of card.querySelector("[data-decision]").elements) control.disabled = true;
  const decided = (await fetchCard(card, card.dataset.park)).fresh?.dataset.decided;
  if (decided) steadily(() => (card.querySelector(".badge").textContent = decided));
}

// A card that was decided here stays, to show how its run goes on.
async function follow(card) {
  if (card.dataset.phase === "ended") return;
  const { fresh } = await fetchCard(card, card.dataset.answered);
  if (fresh && card.isConnected) steadily(() => updateCard(card, fresh));
}

function update(part, fresh) {
  const [card, next] = [part, fresh].map((each) => each.querySelector(":scope > .card"));
  if ("keyed" in part.dataset) return updateList(part, fresh);
  if (!card) return replace(part, fresh);
  if (card.matches(".settled") && card.dataset.answered) follow(card);
  else if (next) updateCard(card, next);
  else if (card.matches(".settled")) follow(card);
  else card.remove();
  if (!("live" in fresh.dataset)) delete part.dataset.live;
}

async function refresh(url, parts) {
  const before = decisions;
  const { page, status, problem } = await fetchPage(url).catch(() => ({ problem: UNREACHABLE }));
  if (status === 404) for (const part of parts) delete part.dataset.live;
  if (status !== 200) return status === 404 ? problem : `${problem} What you see may be out of date.`;
  if (before !== decisions || document.querySelector(".card [aria-busy]")) return;
  if (url === location.href) document.title = page.title;
  steadily(() => {
    document.getElementById("away").hidden = page.getElementById("away").hidden;
    for (const part of parts) {
      const fresh = page.getElementById(part.id);
      if (fresh && "live" in fresh.dataset) fresh.dataset.live = part.dataset.live;
      if (fresh) update(part, fresh);
    }
  });
  tidy();
}

async function keepUp(first = false) {
  const parts = [...document.querySelectorAll(first ? "[data-live][aria-busy]" : "[data-live]")];
  if (parts.length && !document.hidden) {
    const byUrl = Map.groupBy(parts, (part) => part.dataset.live || location.href);
    const problem = (await Promise.all([...byUrl].map((pair) => refresh(...pair)))).find(Boolean);
    steadily(() => explain(document.getElementById("trouble"), problem));
  }
  if (document.querySelector("[data-retry]") && !first) {
    const { status } = await fetchPage(location.href).catch(() => ({ status: 503 }));
    if (status !== 503) location.reload();
  }
  steadily(() => showTimes(document));
  setTimeout(keepUp, 1000 * (document.querySelector("[data-live]")?.dataset.seconds ?? 2));
}

async function decide(form, button) {
  const card = form.closest(".card");
  const body = new URLSearchParams(new FormData(form, button));
  form.ariaBusy = button.ariaBusy = "true";
  decisions++;
  const unsure = `${UNREACHABLE} Your decision may or may not have arrived. It is safe to send it again.`;
  const { page, problem } = await fetchPage(form.action, { method: "POST", body }).catch(() => ({ problem: unsure }));
  decisions++;
  form.ariaBusy = button.ariaBusy = null;
  const fresh = page?.querySelector(".card");
  const alert = (fresh ?? card).querySelector("[role=alert]");
  steadily(
    () => (fresh ? swap(card, fresh) : explain(alert, problem)),
    () => (alert.hidden ? fresh.querySelector("h2").focus({ preventScroll: true }) : (fresh?.querySelector("[aria-invalid]") ?? alert).focus()),
  );
  tidy();
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (event.defaultPrevented) return;
  if ("decision" in form.dataset) {
    event.preventDefault();
    if (!form.ariaBusy) decide(form, event.submitter);
  } else if ("next" in form.dataset) {
    event.preventDefault();
    showNext(form);
  } else if (event.submitter) {
    if (event.submitter.ariaBusy && form.method === "post") event.preventDefault();
    event.submitter.ariaBusy = "true";
  }
});

document.addEventListener("focusin", ({ target }) => target.closest("[data-decision]")?.closest(".card").classList.add("touched"));

// A one-line argument's field is a textarea only so that it can wrap.
document.addEventListener("keydown", (event) => {
  const oneLine = event.target.matches("textarea[data-was]:not(.json)") && !event.target.value.includes("\n");
  if (oneLine && event.key === "Enter" && !event.shiftKey && !event.isComposing) event.preventDefault();
});

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-copy]");
  if (link && navigator.clipboard && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    navigator.clipboard.writeText(link.href).then(() => (link.textContent = "Link copied"), () => location.assign(link.href));
  }
});

addEventListener("pageshow", () => document.querySelectorAll("button[aria-busy]").forEach((button) => (button.ariaBusy = null)));

// There is room for all the filters on a wide screen.
if (matchMedia("(width >= 900px)").matches) document.querySelectorAll(".filters .more").forEach((more) => (more.open = true));
adopt(document.body);
keepUp(true);
