// Keeps a page current, moves it through time, and lets arrow keys walk through grids and charts.

const LEAST_PAUSE_MS = 300;
const RETRY_PAUSE_MS = 1000;
const SLIDER_PAUSE_MS = 250;
const ARROWS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -Infinity, End: Infinity };

const slider = /** @type {HTMLInputElement | null} */ (document.getElementById("slider"));
/** Each live part as the server last sent it. */
const sent = new Map(liveParts(document).map((part) => [part.id, part.outerHTML]));

/** @param {Document} page */
function liveParts(page) {
  return [...page.querySelectorAll("[data-live]")];
}

/** @param {number} milliseconds */
function pause(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

/** @param {ParentNode} within */
function controls(within) {
  return /** @type {HTMLElement[]} */ ([...within.querySelectorAll("a[href], button")]);
}

/**
 * A grid or a chart is one stop for the Tab key: the link that was last in focus, or else its first.
 * @param {Element} group
 */
function keepOneStop(group) {
  const links = controls(group);
  const stop = links.find((link) => link === document.activeElement) ?? links[0];
  for (const link of links) link.tabIndex = link === stop ? 0 : -1;
}

/**
 * Keeps the reader's focus, and leaves a part alone while they select text in it.
 * @param {Element} old
 * @param {Element} fresh
 */
function replace(old, fresh) {
  const selection = getSelection();
  const isSelected = selection && !selection.isCollapsed && old.contains(selection.anchorNode);
  if (isSelected || sent.get(old.id) === fresh.outerHTML) return;
  sent.set(old.id, fresh.outerHTML);
  const [before, after] = [controls(old), controls(fresh)];
  const place = before.indexOf(/** @type {HTMLElement} */ (document.activeElement));
  old.replaceWith(fresh);
  if (place >= 0) {
    const same = [after[place], ...after].find((it) => it?.getAttribute("href") === before[place].getAttribute("href"));
    (same ?? after[place] ?? after.at(-1))?.focus({ preventScroll: true });
  }
  fresh.querySelectorAll("[data-arrows]").forEach(keepOneStop);
}

/** While the cluster is away the server sends only a notice, and the rest stays as it was. */
async function refresh() {
  const response = await fetch(location.href);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!page.getElementById("notice")) throw new Error(page.body.textContent ?? "");
  for (const fresh of liveParts(page)) {
    const old = document.getElementById(fresh.id);
    if (!old) return location.reload();
    replace(old, fresh);
  }
  if (response.ok && document.body.dataset.index !== undefined) {
    document.body.dataset.index = page.body.dataset.index;
    const latest = page.getElementById("slider")?.getAttribute("max");
    if (slider && latest && slider.value === slider.max) slider.value = slider.max = latest;
  }
}

/** The present is fetched again at each event, and any page while it waits for a result. */
async function follow() {
  while (document.body.dataset.index !== undefined || document.querySelector("[data-unsettled]")) {
    let rest = RETRY_PAUSE_MS;
    try {
      if (!document.hidden) {
        if (!document.querySelector("[data-unsettled]")) await fetch(`news?after=${document.body.dataset.index}`);
        const began = performance.now();
        await refresh();
        // However busy the cluster is, a page keeps it at work for a quarter of the time at most.
        rest = Math.max(LEAST_PAUSE_MS, 3 * (performance.now() - began));
      }
    } catch {
      sent.delete("notice");
      document.getElementById("notice")?.replaceChildren("muster web does not answer. This page is no longer current.");
    }
    await pause(rest);
  }
}

/** @param {HTMLInputElement} slider */
function travelBy(slider) {
  const moment = () => new Date(Math.ceil(slider.valueAsNumber));
  let timer = 0;
  slider.addEventListener("input", () => {
    sent.delete("moment");
    document.getElementById("moment")?.replaceChildren(moment().toLocaleString("sv"));
  });
  slider.addEventListener("change", () => {
    const address = new URL(location.href);
    address.searchParams.set("at", moment().toISOString());
    if (slider.value === slider.max) address.searchParams.delete("at");
    address.hash = slider.id;
    clearTimeout(timer);
    timer = setTimeout(() => location.assign(address), SLIDER_PAUSE_MS);
  });
}

document.addEventListener("keydown", (event) => {
  const target = /** @type {HTMLElement} */ (event.target);
  const group = target.closest("[data-arrows]");
  const search = /** @type {HTMLElement | null} */ (document.querySelector("input[type=search]"));
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (group && event.key in ARROWS) {
    const links = controls(group);
    const place = links.indexOf(target) + ARROWS[/** @type {keyof ARROWS} */ (event.key)];
    links[Math.max(0, Math.min(links.length - 1, place))].focus();
    keepOneStop(group);
    event.preventDefault();
  } else if (event.key === "/" && search && !(target instanceof HTMLInputElement)) {
    search.focus();
    event.preventDefault();
  }
});

document.querySelectorAll("[data-arrows]").forEach(keepOneStop);
if (slider) travelBy(slider);
follow();
