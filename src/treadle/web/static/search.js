// Carries a search on through older jobs, a part at a time, until it has a page of matches or is stopped.
"use strict";

(() => {
  const progress = document.getElementById("searching");
  if (!progress) return;
  const part = (name, page = document) => page.getElementById(name);
  const results = part("results"), rows = results.querySelector("tbody"), toggle = part("search-toggle");
  let running = null;

  function say(words) {
    part("search-state").textContent = words;
    toggle.textContent = running ? "Stop" : "Go on";
    part("older").hidden = Boolean(running);
  }

  // Adds what one more part found. Returns whether there is more to look through.
  function add(page) {
    rows.append(...part("results", page).querySelectorAll("tbody tr"));
    results.hidden = !rows.rows.length;
    part("found").textContent = `${rows.rows.length} ${rows.rows.length === 1 ? "job" : "jobs"} on this page`;
    const older = part("older", page), looked = part("looked", page);
    if (older) part("older").href = older.getAttribute("href");
    else part("older").remove();
    if (!older && !rows.rows.length) progress.after(part("nothing", page));
    if (looked) part("looked").replaceWith(looked);
    return Boolean(looked) && rows.rows.length < Number(progress.dataset.enough);
  }

  async function search() {
    const mine = (running = new AbortController());
    say("Searching…");
    try {
      for (let more = true; more; ) {
        const response = await fetch(part("older").href, { signal: mine.signal });
        if (!response.ok) throw new Error(response.statusText);
        more = add(new DOMParser().parseFromString(await response.text(), "text/html"));
      }
      progress.remove();
      if (part("older")) part("older").hidden = false;
    } catch {
      if (running !== mine) return;
      running = null;
      say("The search stopped, since the dashboard or its store did not answer.");
    }
  }

  toggle.hidden = false;
  toggle.addEventListener("click", () => {
    if (!running) return search();
    running.abort();
    running = null;
    say("Stopped. Older jobs may match too.");
  });
  search();
})();
