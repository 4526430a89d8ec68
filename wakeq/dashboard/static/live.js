// Keeps a page up to date, and adds the filter and the keys. Without it, pages work but stay still.

const VERSION = "Wakeq-Version";
const BETWEEN_UPDATES = 300; // Milliseconds.
const AFTER_FAILURE = 2000;

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const byId = (id) => document.getElementById(id);

async function stayLive() {
  let version = "none";
  for (;;) {
    // A hidden tab asks for nothing, so that the dashboard can disconnect.
    while (document.hidden) {
      await new Promise((shown) => document.addEventListener("visibilitychange", shown, { once: true }));
    }
    try {
      // Without no-store, a reload would wait for this request, which shares its place in the cache.
      const response = await fetch(location.href, { headers: { [VERSION]: version }, cache: "no-store" });
      if (response.status !== 204) {
        if (!response.headers.has(VERSION)) throw new Error(`status ${response.status}`);
        const page = new DOMParser().parseFromString(await response.text(), "text/html");
        version = response.headers.get(VERSION);
        for (const id of ["header", "main"]) update(byId(id), page.getElementById(id));
        applyFilter();
      }
      setOffline(false);
      await sleep(BETWEEN_UPDATES);
    } catch {
      setOffline(true);
      version = "none";
      await sleep(AFTER_FAILURE);
    }
  }
}

function setOffline(offline) {
  byId("offline").hidden = !offline;
  document.body.classList.toggle("offline", offline);
}

// Changes only what differs, so that focus, selection, typed text and open details all stay.
function update(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (node.nodeType !== Node.ELEMENT_NODE) {
    node.nodeValue = wanted.nodeValue;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  let child = node.firstChild;
  for (const next of [...wanted.childNodes]) {
    // What lies before a kept element is dropped, since moving that element would cost its focus.
    const kept = next.id && byId(next.id);
    while (kept && kept.parentNode === node && child && child !== kept) child = drop(child);
    if (child && identity(child) === identity(next)) {
      update(child, next);
      child = child.nextSibling;
    } else {
      node.insertBefore(next, child);
    }
  }
  while (child) child = drop(child);
}

// A form is replaced if its action changes, so that a focused button never comes to mean another.
const identity = (node) => [node.nodeName, node.id, node.getAttribute?.("action")].join();

function drop(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

function applyFilter() {
  if (!byId("filter")) return;
  const wanted = byId("filter").value.trim().toLowerCase();
  const rows = [...document.querySelectorAll("[data-name]")];
  for (const row of rows) row.hidden = !row.dataset.name.includes(wanted);
  for (const table of document.querySelectorAll("table.queues")) {
    table.parentNode.hidden = !table.querySelector("[data-name]:not([hidden])");
  }
  byId("no-match").hidden = !wanted || rows.some((row) => !row.hidden);
}

document.addEventListener("input", applyFilter);
document.addEventListener("keydown", (event) => {
  const filter = byId("filter");
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "/" && filter && event.target !== filter) {
    event.preventDefault();
    filter.focus();
  } else if (event.key === "Enter" && event.target === filter) {
    document.querySelector("[data-name]:not([hidden]) a")?.click();
  } else if (event.key === "Escape") {
    byId("back")?.click();
  }
});

if ("live" in document.body.dataset) stayLive();
