// Fetches the page again, and swaps in the parts that change. The agent renders all of it.

const PERIOD_MS = 2000;
const PATIENCE_MS = 10000;

/** @returns {Promise<Document>} */
async function fetchPage() {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch("./", { signal });
  if (!response.ok) {
    throw new Error(`the agent answered ${response.status}`);
  }
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

/** @param {Document} fresh */
function swapIn(fresh) {
  const selection = document.getSelection();
  for (const part of document.querySelectorAll("[data-live]")) {
    const next = fresh.getElementById(part.id);
    const isBeingCopied =
      selection?.type === "Range" && selection.containsNode(part, true);
    if (next && !isBeingCopied && !next.isEqualNode(part)) {
      part.replaceChildren(...next.childNodes);
    }
  }
}

async function refresh() {
  if (!document.hidden) {
    const fresh = await fetchPage().catch(() => null);
    document.body.classList.toggle("stale", !fresh);
    if (fresh) {
      swapIn(fresh);
    }
  }
  setTimeout(refresh, PERIOD_MS);
}

setTimeout(refresh, PERIOD_MS);
