// Keeps what the reader has changed in a decision's form, for that park and in this tab, and marks the changes.

const keyOf = (form) => `draft ${form.elements.park_id.value}`;
const stateOf = (control) => (control.type === "checkbox" ? "checked" : "value");
const controlsOf = (form) => [...form.querySelectorAll(":is(input, select, textarea):not([type=hidden], [readonly])")];

export function restoreDraft(form) {
  form.autocomplete = "off"; // The browser would restore its own copy, which may be older.
  const draft = JSON.parse(sessionStorage.getItem(keyOf(form))) ?? {};
  for (const control of controlsOf(form)) {
    if (control.name in draft && !control.disabled) control[stateOf(control)] = draft[control.name];
  }
  markEdits(form);
}

function markEdits(form) {
  for (const control of form.querySelectorAll("[data-was]")) {
    control.closest(".field").classList.toggle("edited", control.type === "checkbox" ? control.checked : control.value !== control.dataset.was);
  }
  const [ticked, unticked] = [":checked", ":not(:checked)"].map((state) => form.querySelectorAll(`[data-call]${state}`).length);
  const changes = form.querySelector(".edited") ? " with changes" : "";
  const button = form.querySelector("[data-approves]");
  if (button) button.textContent = unticked && ticked ? `Approve ${ticked}${changes}, deny ${unticked}` : `Approve${changes}`;
}

document.addEventListener("input", ({ target }) => {
  const form = target.closest("[data-decision]");
  if (!form) return;
  markEdits(form);
  const draft = controlsOf(form).map((control) => [control.name, control[stateOf(control)]]);
  sessionStorage.setItem(keyOf(form), JSON.stringify(Object.fromEntries(draft)));
});

document.addEventListener("submit", ({ target }) => target.matches("[action='/sign-out']") && sessionStorage.clear());

// A page that comes back from the browser's memory may have missed edits that were made on another.
addEventListener("pageshow", () => document.querySelectorAll("[data-decision]").forEach(restoreDraft));
