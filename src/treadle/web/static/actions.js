// Clears a notice, drops the second half of a double click, and takes a large bulk action through its slices.
"use strict";

{
  const notice = document.getElementById("notice");
  setTimeout(() => notice?.remove(), notice?.matches(".completed") ? 8000 : 20000);
  addEventListener("pagehide", () => notice?.remove());

  // The second click would replace the notice of the first, or land on another job's button on the next page.
  addEventListener("click", (event) => {
    if (event.detail > 1 && event.target.closest("form[method=post] button")) event.preventDefault();
  });

  const form = document.querySelector("#bulk[method=post]");
  if (form) runInSlices(form);
}

function runInSlices(form) {
  const PAGES_PER_POST = 3;
  const find = (selector) => form.querySelector(selector);
  const [go, stop, bar, heading] = ["[data-go]", "[data-stop]", "progress", "h1"].map(find);
  const jobs = (count) => `${count.toLocaleString("en")} ${count === 1 ? "job" : "jobs"}`;
  const inputs = [...form.querySelectorAll("[name=counted]")];
  const pages = inputs.map((input) => input.value); // the newest jobs first
  const { verb, next } = form.dataset;
  let total = Number(form.dataset.total);
  let read = Number(form.dataset.read);
  let sums = { changed: 0, stopping: 0, left: 0 };
  let isStopped = false;

  function show(words, isBusy) {
    find("[data-progress]").hidden = !words;
    find("[data-progress] p").textContent = words;
    bar.hidden = stop.hidden = !isBusy;
    go.disabled = isBusy || !total;
  }

  async function ask(address, options) {
    const response = await fetch(address, { ...options, signal: AbortSignal.timeout(60000) });
    if (!response.ok) throw new Error(`the dashboard answered ${response.status} ${response.statusText}`);
    return response.json();
  }

  async function count() {
    let before = form.dataset.before;
    let why = "The count was stopped";
    heading.textContent = "Counting…";
    try {
      while (before !== null && !isStopped) {
        show(`Found ${jobs(total)} so far, among ${jobs(read)}.`, true);
        const slice = await ask(`${next}&before=${before}`);
        pages.push(...slice.pages);
        [total, read, before] = [total + slice.total, read + slice.read, slice.before];
      }
    } catch (error) {
      why = `The count failed (${error.message})`;
    }
    go.textContent = `${verb} ${jobs(total)}`;
    heading.textContent = `${go.textContent}?`;
    show(before === null ? "" : `${why} after ${jobs(read)}. Older jobs will be left as they are.`, false);
  }

  async function act() {
    const isOldestFirst = ["retry", "move"].includes(find("[name=action]").value);
    const done = () => sums.changed + sums.left;
    for (const input of inputs) input.remove();
    const fields = [...new FormData(form)];
    find("[name=to]")?.setAttribute("readonly", "");
    isStopped = false;
    bar.max = total;
    find("[data-back]").hidden = true; // Stop says how far the action got, and leaving would not
    while (pages.length && !isStopped) {
      bar.value = done();
      show(`${done().toLocaleString("en")} of ${jobs(total)} done. Keep this page open.`, true);
      const start = isOldestFirst ? Math.max(pages.length - PAGES_PER_POST, 0) : 0;
      const part = pages.slice(start, start + PAGES_PER_POST).map((page) => ["counted", page]);
      const body = new URLSearchParams([...fields, ...part, ...Object.entries(sums), ["more", "yes"]]);
      try {
        sums = await ask(form.getAttribute("action"), { method: "POST", body });
      } catch (error) {
        find("[data-back]").hidden = false;
        if (!done()) find("[name=to]")?.removeAttribute("readonly");
        return show(`It failed after ${jobs(done())} (${error.message}). Press the button to go on.`, false);
      }
      pages.splice(start, PAGES_PER_POST);
    }
    for (const [name, value] of Object.entries({ ...sums, unreached: total - done() })) {
      form.append(Object.assign(document.createElement("input"), { type: "hidden", name, value }));
    }
    form.submit();
  }

  stop.addEventListener("click", () => (isStopped = true));
  form.addEventListener("submit", (event) => {
    if (!next && pages.length <= PAGES_PER_POST && inputs[0]?.isConnected) return;
    event.preventDefault();
    if (!go.disabled) act();
  });
  if (next) count();
}
