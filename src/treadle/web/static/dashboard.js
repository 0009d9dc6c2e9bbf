// Every page works without this file. It adds questions before changes, a shortcut, and where a graph opens.
"use strict";

const main = document.querySelector("main");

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

addEventListener("pageshow", reflectSelection);
addEventListener("refreshed", reflectSelection);

const graph = main.querySelector(".graph"), opening = graph?.querySelector("[data-opening] rect");
if (opening) {
  const { x, y, width, height } = opening.getBBox();
  graph.scrollTo(x + (width - graph.clientWidth) / 2, y + (height - graph.clientHeight) / 2);
}
