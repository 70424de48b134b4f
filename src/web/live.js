// The pages work without this. It keeps the inbox current, scrolls to differences, and runs a query on Ctrl+Enter.
"use strict";

const PAUSE_MILLISECONDS = 1000;
const ANSWER_MILLISECONDS_MAX = 15000;

/** @param {Element} shown @param {Element | null} fresh */
function update(shown, fresh) {
  if (!fresh || fresh.innerHTML === shown.innerHTML) return;
  const focused = shown.contains(document.activeElement) ? document.activeElement?.id : "";
  shown.replaceChildren(...fresh.childNodes);
  if (focused) document.getElementById(focused)?.focus();
}

/** @returns {Promise<boolean>} whether the server answered */
async function refresh() {
  const reply = await fetch(location.href, { signal: AbortSignal.timeout(ANSWER_MILLISECONDS_MAX) });
  if (reply.status === 401) location.reload();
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
  if (cell) table.scrollLeft = Math.min(cell.right - frame.right, cell.left - frame.left);
}

document.addEventListener("keydown", (event) => {
  const box = event.target;
  const isShortcut = event.key === "Enter" && (event.ctrlKey || event.metaKey);
  if (isShortcut && box instanceof HTMLTextAreaElement && "submit" in box.dataset) box.form?.requestSubmit();
});
