// Keeps a page up to date. It changes only what differs, leaves what the operator is using, and says when it is behind.
"use strict";

(() => {
  const EVERY = 2000, SLOW = 4000, GIVE_UP = 15000;
  const main = document.querySelector("main");
  const FIELDS = "input:not([type=hidden], [type=checkbox]), select, textarea";
  let shownAt = Date.now(); // when the page last showed all that the store said
  let askedAt = null, trouble = null, held = null, latest = null;
  let pointed = null, inUse = [], isPressed = false;

  // What a node stands for, not where it is: a row may come or go, and Enter must not then reach another button.
  function keyOf(node) {
    if (node.nodeType !== Node.ELEMENT_NODE) { // text goes with the element before it
      return node.nodeName + (node.previousElementSibling ? keyOf(node.previousElementSibling) : "");
    }
    const values = (selector) => [...node.querySelectorAll(selector)].map((each) => each.value);
    const own = {
      tr: () => node.querySelector("th a")?.getAttribute("href") ?? node.cells[0]?.textContent,
      li: () => node.querySelector("strong")?.textContent.replace(/\d[\d,.]*/g, ""),
      section: () => node.querySelector("h2")?.firstChild?.textContent,
      form: () => [node.getAttribute("action"), values(":scope > input[type=hidden]")],
      a: () => node.getAttribute("href"),
      button: () => node.value,
      input: () => [node.type, node.name],
      div: () => node.classList[0],
    }[node.localName];
    return JSON.stringify([node.localName, node.getAttribute("id") ?? own?.()]);
  }

  const isEdited = (field) =>
    field.localName === "select"
      ? field.selectedIndex !== Math.max(0, [...field.options].findIndex((each) => each.defaultSelected))
      : field.value !== field.defaultValue;
  const isSelected = (node) => !getSelection().isCollapsed && getSelection().getRangeAt(0).intersectsNode(node);
  const precedes = (node, other) => node.compareDocumentPosition(other) & Node.DOCUMENT_POSITION_FOLLOWING;

  // Why this node must be neither removed nor moved, if so.
  function useOf(node) {
    if (isSelected(node)) return "text is selected";
    return inUse.find(([used]) => node.contains(used))?.[1];
  }

  // Why the children of `old` cannot become `wanted` now, if so.
  function obstacle(old, wanted) {
    const children = [...old.childNodes];
    const first = children.findIndex((child, index) => child !== wanted[index]);
    if (first < 0 && wanted.length === children.length) return null;
    if (old.localName === "tbody" && old.querySelector(":checked")) return "rows are ticked";
    const isAbove = pointed && (old.contains(pointed) && old !== pointed
      ? first >= 0 && precedes(children[first], pointed) || children[first] === pointed
      : pointed.contains(old) || precedes(old, pointed));
    if (isAbove && [...children, ...wanted].some((node) => node.nodeType === Node.ELEMENT_NODE)) {
      return "the pointer is on a row or a button";
    }
    const staying = wanted.filter((node) => node.parentNode === old);
    const isReordered = staying.some((node, index) => index && precedes(node, staying[index - 1]));
    return children.filter((child) => isReordered || !staying.includes(child)).map(useOf).find(Boolean);
  }

  function patch(old, fresh) {
    if (old.isEqualNode(fresh)) return;
    if (old.nodeType !== Node.ELEMENT_NODE) {
      if (isSelected(old)) held = "text is selected";
      else old.data = fresh.data;
      return;
    }
    if (old.matches(FIELDS) && useOf(old)) return;
    if (old.matches("tr:has(:checked)")) { // an action on a ticked row must act on what was ticked
      held = "rows are ticked";
      return;
    }
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
      if (name === "open" || old.getAttribute(name) === fresh.getAttribute(name)) continue;
      if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
      else old.removeAttribute(name);
    }
    patchChildren(old, fresh);
  }

  function patchChildren(old, fresh) {
    const spare = new Map();
    for (const child of old.childNodes) {
      const key = keyOf(child);
      if (!spare.has(key)) spare.set(key, []);
      spare.get(key).push(child);
    }
    const wanted = [...fresh.childNodes].map((child) => [child, keyOf(child)]).map(([child, key]) => {
      const match = spare.get(key)?.shift(); // patching takes nodes from `fresh`, so the keys are read first
      if (match) patch(match, child);
      return match ?? child;
    });
    const reason = obstacle(old, wanted);
    if (reason) {
      held = reason;
      return;
    }
    for (const child of [...spare.values()].flat()) child.remove();
    wanted.forEach((node, index) => {
      if (old.childNodes[index] !== node) old.insertBefore(node, old.childNodes[index] ?? null);
    });
  }

  function show() {
    const focused = document.activeElement;
    const canHover = isPressed || matchMedia("(hover: hover)").matches; // on a phone, :hover outlasts the touch
    pointed = canHover ? main.querySelector(":is(tbody tr, li, a, button, summary):hover") : null;
    inUse = [
      ...[...main.querySelectorAll(FIELDS)]
        .filter((field) => field === focused || isEdited(field))
        .map((field) => [field, "a field is in use"]),
      ...[...main.querySelectorAll(":checked:is(input)")].map((box) => [box, "rows are ticked"]),
    ];
    const top = pointed?.getBoundingClientRect().top;
    held = null;
    document.title = latest.title;
    patch(main, latest.main.cloneNode(true));
    if (pointed?.isConnected) scrollBy(0, pointed.getBoundingClientRect().top - top); // text above may wrap anew
    if (focused.isConnected) focused.focus({ preventScroll: true });
    if (!held) shownAt = latest.at;
    main.dispatchEvent(new Event("refreshed", { bubbles: true }));
  }

  function report() {
    const seconds = Math.round((Date.now() - shownAt) / 1000);
    const age = seconds < 120 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
    const isSlow = askedAt !== null && Date.now() - askedAt >= SLOW;
    const cause = trouble ?? (isSlow ? "The dashboard or its store is slow to answer." : null);
    const stale = document.getElementById("stale"), paused = document.getElementById("paused");
    stale.hidden = !cause;
    // The cause is an alert, so it is written only when it changes.
    if (cause && stale.firstElementChild.textContent !== cause) stale.firstElementChild.textContent = cause;
    stale.lastElementChild.textContent = `What this page shows is ${age} old. It keeps trying.`;
    paused.hidden = Boolean(cause) || !held;
    paused.textContent = `Some updates are paused while ${held}. Part of this page is ${age} old.`;
  }

  async function ask() {
    // A page that is costly to make again names another, which only shows whether the store answers.
    const probe = main.dataset.live;
    try {
      const response = await fetch(probe || location.href, { signal: AbortSignal.timeout(GIVE_UP) });
      if (response.status === 503) return "The store is not answering.";
      if (response.status === 401 || response.status === 403) return "You are signed out. Reload to sign in.";
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      const fresh = page.querySelector("main#main");
      if (!fresh || response.status >= 500) return "The dashboard is not answering.";
      if (!probe) latest = { main: fresh, title: page.title, at: Date.now() };
      return null;
    } catch (error) {
      return `The dashboard ${error.name === "TimeoutError" ? "or its store " : ""}is not answering.`;
    }
  }

  async function update() {
    if (!main.hasAttribute("data-live")) return;
    if (!document.hidden) {
      askedAt = Date.now();
      trouble = await ask();
      askedAt = null;
      if (!trouble && latest) show();
      report();
    }
    setTimeout(update, EVERY);
  }

  for (const name of ["pointerdown", "pointerup", "pointercancel", "contextmenu"]) {
    addEventListener(name, () => (isPressed = name === "pointerdown"));
  }
  setInterval(report, 1000);
  setTimeout(update, EVERY);
})();
