// The pages work without this. It tells the time zone, keeps the inbox current, and saves some clicks.
"use strict";

const PAUSE_MILLISECONDS = 1000;
const ANSWER_MILLISECONDS_MAX = 15000;

// The server writes times in this zone. The sign-in page sets it before any time is shown.
document.cookie = `asofdb_zone=${Intl.DateTimeFormat().resolvedOptions().timeZone}; Path=/; SameSite=Lax`;

const boxes = () => [...document.querySelectorAll(".pick input")];
const pickedIds = () => new Set(boxes().filter((box) => box.checked).map((box) => box.id));

/** @param {Element} shown @param {Element | null} fresh */
function update(shown, fresh) {
  if (!fresh || fresh.innerHTML === shown.innerHTML) return;
  const focused = shown.contains(document.activeElement) ? document.activeElement?.id : "";
  const picked = pickedIds();
  shown.replaceChildren(...fresh.childNodes);
  // A proposal that has just arrived is never ticked, whatever the address says.
  for (const box of boxes()) box.checked = picked.has(box.id);
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

/** @returns {Promise<boolean>} whether the server answered */
async function refresh() {
  const reply = await fetch(location.href, { signal: AbortSignal.timeout(ANSWER_MILLISECONDS_MAX) });
  // Reloading would lose the ticks and the note, which sending the form keeps.
  if (reply.status === 401 && pickedIds().size === 0) location.reload();
  if (!reply.ok) return false;
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  for (const shown of document.querySelectorAll("[data-live]")) update(shown, page.getElementById(shown.id));
  return true;
}

async function keepCurrent() {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, PAUSE_MILLISECONDS));
    if (document.hidden) continue;
    const isCurrent = await refresh().catch(() => false);
    document.getElementById("stale")?.toggleAttribute("hidden", isCurrent);
  }
}

if (document.querySelector("[data-live]")) keepCurrent();

// On a narrow screen, the column that changed may be out of sight.
for (const table of document.querySelectorAll(".scroll")) {
  const cell = table.querySelector("del, ins")?.closest("td")?.getBoundingClientRect();
  const frame = table.getBoundingClientRect();
  if (cell) table.scrollLeft = Math.min(cell.right - frame.left - table.clientWidth, cell.left - frame.left);
}

document.addEventListener("keydown", (event) => {
  const box = event.target;
  if (event.key !== "Enter" || event.isComposing || !(box instanceof HTMLTextAreaElement)) return;
  const isShortcut = box.dataset.submit === "enter" ? !event.shiftKey : event.ctrlKey || event.metaKey;
  if (!box.dataset.submit || !isShortcut) return;
  event.preventDefault();
  box.form?.requestSubmit();
});

document.addEventListener("click", (event) => {
  const link = event.target instanceof Element ? event.target.closest("a") : null;
  if (link?.dataset.pick) {
    event.preventDefault();
    for (const box of boxes()) box.checked = link.dataset.pick === "all";
  } else if (link && "copy" in link.dataset && navigator.clipboard && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    navigator.clipboard.writeText(link.href).then(() => link.classList.add("copied"), () => location.assign(link.href));
  }
});
