// Keeps the buttons that act on someone's request where the reader last saw them, while the page changes.

const SETTLE_MS = 1000;
const timers = new WeakMap();

function isOnScreen(element) {
  const { top, bottom, height } = element.getBoundingClientRect();
  return height > 0 && bottom > 0 && top < innerHeight;
}

// Each button on the screen, by what it does, which stays the same when its markup is served again.
function places() {
  const buttons = [...document.querySelectorAll(":is(.card, .letter) form button:enabled")].filter(isOnScreen);
  return new Map(buttons.map((button) => [purposeOf(button), { button, top: button.getBoundingClientRect().top }]));
}

function purposeOf(button) {
  return [button.form.action, button.closest(".card")?.dataset.park, button.value].join(" ");
}

// The buttons on the screen that weren't in the same place before.
function movedSince(before) {
  const moved = [...places()].filter(([purpose, { top }]) => !(Math.abs(before.get(purpose)?.top - top) < 2));
  return moved.map(([, { button }]) => button);
}

// Makes a change, and scrolls so that what the reader is looking at stays put. Safari doesn't do that by itself.
function anchored(change) {
  const buttons = [...places().values()].map(({ button }) => button);
  const cards = [...document.querySelectorAll(".card")].filter(isOnScreen);
  const tops = [...buttons, ...cards].map((element) => [element, element.getBoundingClientRect().top]);
  change();
  const [anchor, top] = tops.find(([element]) => element.getClientRects().length) ?? [];
  const shift = anchor ? anchor.getBoundingClientRect().top - top : 0;
  if (Math.abs(shift) >= 1) scrollBy(0, shift);
}

function hold(button) {
  button.ariaDisabled = "true";
  clearTimeout(timers.get(button));
  timers.set(button, setTimeout(() => (button.ariaDisabled = null), SETTLE_MS));
}

// Makes a change, and then any `scroll` that is meant. A button that has moved or appeared takes no click for a moment.
export function steadily(change, scroll) {
  const before = places();
  anchored(change);
  scroll?.();
  movedSince(before).forEach(hold);
}

// Makes a change that can wait, and undoes it if a button would move. Returns whether it was made.
export function ifNothingMoves(change, undo) {
  const [before, scrolled] = [places(), scrollY];
  anchored(change);
  if (!movedSince(before).length) return true;
  undo();
  if (scrollY !== scrolled) scrollTo(scrollX, scrolled);
  return false;
}

// A key presses the button that has the focus, wherever that is, so only a pointer's clicks (`detail` > 0) are checked.
document.addEventListener("click", (event) => {
  const button = event.target.closest(":is(.card, .letter) form button");
  const held = button?.ariaDisabled && event.detail > 0;
  if (held) hold(button);
  if (held || (button && event.detail > 1)) event.preventDefault();
});
