// Every page works without this file. It adds updates, questions before changes, and a shortcut.
"use strict";

const main = document.querySelector("main");
const focusable = () => [...main.querySelectorAll("a, button, summary, [tabindex]")];
let pressed = false;

// What a control does, not where it is: a row may come or go, and Enter must not then reach another button.
const identity = (control) =>
  JSON.stringify([
    control.tagName,
    control.getAttribute("href") ?? control.value ?? control.parentElement.id,
    control.form ? [...new FormData(control.form)] : null,
  ]);
const twins = (key) => focusable().filter((each) => identity(each) === key);
const isBusy = () => document.hidden || pressed || !getSelection().isCollapsed;

function show(fresh) {
  const focused = document.activeElement;
  const key = main.contains(focused) ? identity(focused) : null;
  const place = twins(key).indexOf(focused);
  const scrolled = () => [...main.querySelectorAll("pre, .graph")];
  const offsets = scrolled().map((each) => [each.scrollLeft, each.scrollTop]);
  for (const old of main.querySelectorAll("details[id]")) {
    fresh.querySelector(`#${old.id}`)?.toggleAttribute("open", old.open);
  }
  main.toggleAttribute("data-live", fresh.hasAttribute("data-live"));
  main.replaceChildren(...fresh.childNodes);
  scrolled().forEach((each, index) => each.scrollTo(...(offsets[index] ?? [0, 0])));
  (twins(key)[place] ?? twins(key)[0])?.focus({ preventScroll: true });
}

async function update() {
  if (!isBusy()) {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(30000) }).catch(() => null);
    const text = response?.ok || response?.status === 404 ? await response.text().catch(() => "") : "";
    const page = new DOMParser().parseFromString(text, "text/html");
    const fresh = page.querySelector("main#main");
    document.getElementById("stale").hidden = Boolean(fresh);
    if (fresh && !isBusy()) {
      document.title = page.title;
      show(fresh);
    }
  }
  plan();
}

function plan() {
  if (main.hasAttribute("data-live")) setTimeout(update, 2000);
}

const selected = () => main.querySelectorAll("input[name=id]:checked").length;

function reflectSelection() {
  for (const button of main.querySelectorAll("[data-selected]")) button.disabled = !selected();
}

addEventListener("change", ({ target }) => {
  if (target.matches("[data-all]")) {
    for (const box of main.querySelectorAll("input[name=id]")) box.checked = target.checked;
  }
  reflectSelection();
});

addEventListener("submit", (event) => {
  const button = event.submitter;
  const question = button?.hasAttribute("data-selected")
    ? `${button.textContent} ${selected()} ${selected() === 1 ? "job" : "jobs"}?`
    : button?.dataset.ask;
  if (question && !confirm(question)) event.preventDefault();
});

addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input, select")) {
    event.preventDefault();
    document.getElementById("find").focus();
  }
});

for (const name of ["pointerdown", "pointerup", "pointercancel", "contextmenu"]) {
  addEventListener(name, () => (pressed = name === "pointerdown"));
}
addEventListener("pageshow", reflectSelection);

plan();
