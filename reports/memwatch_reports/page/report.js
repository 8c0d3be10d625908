// Draws each card's chart. Recorded names never reach Plotly, which would read them as markup:
// they are shown only through textContent.
"use strict";

const tip = document.getElementById("tip");
const MIB = 2 ** 20, GIB = 2 ** 30;
const ALARMS = new Set(["stall", "preemption", "kv_miscount", "reading_failed"]);
const SYMBOLS = new Map([["pause", "square"], ["resume", "triangle-right"]]);
let run, charts, tick, tickName;
let zoom = null; // The range that is shown, in seconds. It is null for the whole run.

function formatBytes(size) {
  if (size === null) return "unknown";
  for (const [unit, name, decimals] of [[GIB, "GiB", 2], [MIB, "MiB", 1], [1024, "KiB", 1]]) {
    if (Math.abs(size) >= unit) return `${(size / unit).toFixed(decimals)} ${name}`;
  }
  return `${size} B`;
}

function themeColour(name) {
  tip.style.outlineColor = `var(--${name})`; // light-dark() is resolved only where it is used.
  return getComputedStyle(tip).outlineColor;
}

function draw(chart, card) {
  const [ink, muted, rule, bad, warn] = ["ink", "muted", "rule", "bad", "warn"].map(themeColour);
  const stacked = card.time.map((_, i) => card.owners.reduce((sum, owner) => sum + Math.max(0, owner.bytes[i]), 0));
  const top = Math.max(card.budget ?? 0, ...stacked, MIB);
  const [unit, unitName] = top >= 2 * GIB ? [GIB, " GiB"] : [MIB, " MiB"];
  const x = card.time.map((seconds) => seconds / tick);
  const traces = card.owners.map((owner) => ({
    x, y: owner.bytes.map((size) => Math.max(0, size) / unit), stackgroup: "owners",
    mode: "none", fillcolor: owner.colour, hoverinfo: "none",
  }));
  traces.push({
    x, y: card.total.map((size) => (size === null ? null : size / unit)),
    mode: x.length > 1 ? "lines" : "markers", line: { color: ink, width: 1.5 }, hoverinfo: "none",
  });
  const kinds = [...new Set(card.events.map((event) => event.kind))];
  const lanes = Math.min(kinds.length, 4);
  traces.push({
    x: card.events.map((event) => event.time / tick),
    y: card.events.map((event) => kinds.indexOf(event.kind) % lanes),
    yaxis: "y2", mode: "markers", hoverinfo: "skip", cliponaxis: false,
    marker: {
      size: 8, symbol: card.events.map((event) => SYMBOLS.get(event.kind) ?? "triangle-down"),
      color: card.events.map((event) => (ALARMS.has(event.kind) ? bad : SYMBOLS.has(event.kind) ? warn : muted)),
    },
  });
  const budget = { type: "line", xref: "paper", x0: 0, x1: 1, y0: card.budget / unit, y1: card.budget / unit };
  const axis = { gridcolor: rule, zeroline: false, ticklabelstandoff: 6 };
  const laneHeight = 0.04 * lanes;
  return Plotly.react(chart, traces, {
    margin: { l: 68, r: 8, t: 6, b: 28 },
    paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: muted },
    showlegend: false, hovermode: "x", hoverdistance: -1,
    xaxis: {
      ...axis, range: (zoom ?? [0, Math.max(run.seconds, 0.1)]).map((seconds) => seconds / tick), ticksuffix: tickName, showgrid: false,
      showspikes: true, spikemode: "across", spikedash: "solid", spikecolor: ink,
      spikethickness: -2, // This draws it one pixel wide, without the halo that a positive width gets.
    },
    yaxis: {
      ...axis, range: [0, (1.05 * top) / unit], domain: [0, 1 - laneHeight],
      ticksuffix: unitName, tickformat: ",~f", fixedrange: true,
    },
    yaxis2: { domain: [1 - Math.max(laneHeight, 0.001), 1], range: [-0.5, lanes - 0.5], visible: false, fixedrange: true },
    shapes: card.budget ? [{ ...budget, line: { color: bad, width: 1.5, dash: "dash" } }] : [],
  }, { displayModeBar: false, responsive: true, doubleClick: false, showTips: false });
}

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function showTip(card, index, pointer) {
  const seconds = card.time[index];
  const clock = new Date((run.started + seconds) * 1000).toLocaleTimeString([], { hour12: false });
  const during = card.phase[index] ? ` · peak of ${card.phase[index]}` : "";
  const row = (className, size, ...label) =>
    element("tr", className, element("td", "", ...label), element("td", "", formatBytes(size)));
  const rows = card.owners.filter((owner) => owner.bytes[index] !== 0).reverse().map((owner) => {
    const swatch = element("i", "");
    swatch.style.background = owner.colour;
    return row("", owner.bytes[index], swatch, owner.name);
  });
  // Each event is listed at the sample nearest to it.
  const from = ((card.time[index - 1] ?? -Infinity) + seconds) / 2;
  const until = (seconds + (card.time[index + 1] ?? Infinity)) / 2;
  const events = card.events.filter((event) => event.time >= from && event.time < until);
  tip.replaceChildren(
    element("p", "muted", `${(seconds / tick).toFixed(1)}${tickName} · ${clock}${during}`),
    ...events.map((event) => element("p", "note", `▾ ${event.text}`)),
    element("table", "", row("total", card.total[index], card.totalName), ...rows),
  );
  tip.hidden = false;
  const left = pointer.clientX + 18 + tip.offsetWidth < innerWidth ? pointer.clientX + 18 : pointer.clientX - 18 - tip.offsetWidth;
  tip.style.left = `${Math.max(4, left)}px`;
  tip.style.top = `${Math.max(4, Math.min(pointer.clientY - 40, innerHeight - tip.offsetHeight - 8))}px`;
}

const drawAll = () => Promise.all(charts.map((chart, i) => draw(chart, run.cards[i])));

function zoomAll(range) {
  zoom = range;
  drawAll();
}

async function show(page) {
  run = JSON.parse(page.getElementById("charts").textContent);
  charts = [...document.querySelectorAll(".chart")];
  [tick, tickName] = run.seconds > 7200 ? [3600, " h"] : run.seconds > 300 ? [60, " min"] : [1, " s"];
  const fresh = charts.filter((chart) => !chart.on);
  await drawAll();
  for (const chart of fresh) {
    const card = () => run.cards[charts.indexOf(chart)];
    const zoomed = () => chart.layout.xaxis.range.map((at) => at * tick);
    chart.on("plotly_hover", ({ points, event }) => showTip(card(), points[0].pointIndex, event));
    chart.on("plotly_unhover", () => (tip.hidden = true));
    chart.on("plotly_doubleclick", () => zoomAll(null));
    chart.on("plotly_relayout", (change) => "xaxis.range[0]" in change && zoomAll(zoomed()));
  }
}

show(document);

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
systemIsDark.addEventListener("change", drawAll);
document.getElementById("theme").addEventListener("click", () => {
  const settings = document.documentElement.dataset;
  settings.theme = (settings.theme ?? (systemIsDark.matches ? "dark" : "light")) === "dark" ? "light" : "dark";
  drawAll();
});
