// Fetches the page again every two seconds, and keeps the charts, the zoom and whatever is unfolded.
"use strict";

const live = document.getElementById("live");
let isDragging = false;
addEventListener("pointerdown", () => (isDragging = true));
addEventListener("pointerup", () => (isDragging = false));

async function update() {
  // Not location.href, since fetch refuses a URL that has a password in it.
  const reply = await fetch(`${location.origin}${location.pathname}?update=1`, { signal: AbortSignal.timeout(20000) });
  if (!reply.ok) throw new Error(`status ${reply.status}`);
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  if (isDragging || String(getSelection())) return;
  const [main, next] = [document, page].map((each) => each.querySelector("main"));
  const folds = main.querySelectorAll("details"), slots = next.querySelectorAll(".chart");
  next.querySelectorAll("details").forEach((fold, i) => (fold.open = folds[i]?.open ?? fold.open));
  const scrolled = scrollY;
  charts.forEach((chart, i) => (slots[i] ? slots[i].replaceWith(chart) : Plotly.purge(chart)));
  main.replaceWith(next);
  scrollTo(scrollX, scrolled);
  document.getElementById("headline").textContent = page.getElementById("headline").textContent;
  await show(page);
}

async function keepUp() {
  try {
    if (!document.hidden) await update();
    Object.assign(live, { textContent: "live", className: "status running" });
  } catch {
    // What was last seen stays, since that is when it is wanted.
    Object.assign(live, { textContent: "the server does not answer", className: "status failed" });
  }
  setTimeout(keepUp, 2000);
}

setTimeout(keepUp, 2000);
