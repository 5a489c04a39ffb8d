// Keeps a page current, moves it through time, and lets arrow keys walk through grids and charts.

const LEAST_PAUSE_MS = 300;
const RETRY_PAUSE_MS = 1000;
const SLIDER_PAUSE_MS = 250;
const ARROWS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -Infinity, End: Infinity };

const slider = /** @type {HTMLInputElement | null} */ (document.getElementById("slider"));
/** Whether the last request for this page went unanswered, by `muster web` or by the cluster. */
let isBehind = false;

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
 * Makes a node like `fresh` by changing only what differs, so that tables keep their scrolling.
 * @param {ChildNode} old
 * @param {ChildNode} fresh
 */
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!(old instanceof Element && fresh instanceof Element && old.nodeName === fresh.nodeName)) {
    return old.replaceWith(fresh);
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const [before, after] = [[...old.childNodes], [...fresh.childNodes]];
  for (const [place, child] of after.entries()) {
    if (before[place]) morph(before[place], child);
    else old.append(child);
  }
  for (const child of before.slice(after.length)) child.remove();
}

/**
 * Updates a live part. The focus stays with its link, even if that moves to another row.
 * @param {Element} old
 * @param {Element} fresh
 */
function update(old, fresh) {
  const place = controls(old).indexOf(/** @type {HTMLElement} */ (document.activeElement));
  const address = document.activeElement?.getAttribute("href");
  morph(old, fresh);
  if (place >= 0) {
    const after = controls(old);
    const same = [after[place], ...after].find((it) => it?.getAttribute("href") === address);
    (same ?? after[place] ?? after.at(-1))?.focus({ preventScroll: true });
  }
  old.querySelectorAll("[data-arrows]").forEach(keepOneStop);
}

function isLive() {
  return document.body.dataset.index !== undefined;
}

function isUnsettled() {
  return document.querySelector("[data-unsettled]") !== null;
}

/** An update would change the text under a selection, so the page waits while there is one. */
function isPaused() {
  const selection = getSelection();
  if (!selection || selection.isCollapsed || !(isLive() || isUnsettled())) return false;
  return liveParts(document).some((part) => selection.containsNode(part, true));
}

function showStatus() {
  document.getElementById("paused")?.toggleAttribute("hidden", !isPaused());
  const status = isLive() ? document.getElementById("status") : null;
  if (status) status.textContent = isPaused() ? "Paused" : isBehind ? "Not current" : "Live";
}

/** While the cluster is away the server sends only a notice, and the rest stays as it was. */
async function refresh() {
  const response = await fetch(location.href);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!page.getElementById("notice")) throw new Error(page.body.textContent ?? "");
  isBehind = response.status >= 500;
  if (isPaused()) return;
  const isSliding = slider !== null && slider.valueAsNumber !== Number(slider.defaultValue);
  for (const fresh of liveParts(page)) {
    const old = document.getElementById(fresh.id);
    if (!old) return location.reload();
    if (!(isSliding && old.id === "moment")) update(old, fresh);
  }
  if (isLive() && !isBehind) document.body.dataset.index = page.body.dataset.index;
  const freshSlider = page.getElementById("slider");
  if (slider && freshSlider && !isSliding) {
    morph(slider, freshSlider);
    slider.value = slider.defaultValue;
  }
}

/** The present is fetched again at each event, and any page while it waits for a result. */
async function follow() {
  while (isLive() || isUnsettled()) {
    let rest = RETRY_PAUSE_MS;
    try {
      if (!document.hidden && !isPaused()) {
        if (!isUnsettled()) await fetch(`news?after=${document.body.dataset.index}`);
        const began = performance.now();
        await refresh();
        // However busy the cluster is, a page keeps it at work for a quarter of the time at most.
        rest = Math.max(LEAST_PAUSE_MS, 3 * (performance.now() - began));
      }
    } catch {
      isBehind = true;
      const words = "muster web does not answer. This page is no longer current.";
      const fault = Object.assign(document.createElement("p"), { className: "fault", textContent: words });
      const notice = document.getElementById("notice");
      if (notice?.textContent !== words) notice?.replaceChildren(fault);
    }
    showStatus();
    await pause(rest);
  }
}

/**
 * Writes a time as the server does: in its time zone, whichever zone the browser is in.
 * @param {number} time
 * @param {[from: number, seconds: number][]} offsets
 */
function inServerZone(time, offsets) {
  const [, seconds] = offsets.filter(([from]) => from <= time).at(-1) ?? [0, 0];
  return new Date(time + 1000 * seconds).toISOString().slice(0, 19).replace("T", " ");
}

/** @param {HTMLInputElement} slider */
function travelBy(slider) {
  const moment = () => Math.ceil(slider.valueAsNumber);
  let timer = 0;
  slider.addEventListener("input", () => {
    const time = inServerZone(moment(), JSON.parse(slider.dataset.offsets ?? "[]"));
    document.getElementById("moment")?.replaceChildren(time);
    slider.ariaValueText = time;
  });
  slider.addEventListener("change", () => {
    const address = new URL(location.href);
    address.searchParams.set("at", new Date(moment()).toISOString());
    if (slider.value === slider.max) address.searchParams.delete("at");
    address.hash = slider.id;
    clearTimeout(timer);
    timer = setTimeout(() => location.assign(address), SLIDER_PAUSE_MS);
  });
}

document.addEventListener("selectionchange", showStatus);

// Back may bring a page as it was left, with the slider and the fields set for the page that followed.
addEventListener("pageshow", (event) => {
  if (event.persisted) location.reload();
});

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
