"use strict";
const { charts, runs, unit } = JSON.parse(document.getElementById("data").textContent);
const axis = document.getElementById("axis");
const config = {
  responsive: true,
  displaylogo: false,
  modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]],
};

const longest = Math.max(0, ...runs.map((run) => run.axes.time?.at(-1) ?? 0));
const [timeUnit, seconds] =
  longest > 7200 ? ["hours", 3600] : longest > 300 ? ["minutes", 60] : ["seconds", 1];
for (const { axes } of runs) axes.time &&= axes.time.map((time) => time / seconds);

// Steps, on the chosen axis. A run whose log cannot place them there has none.
function along(run, steps) {
  const from = run.axes.step, to = run.axes[axis.value];
  if (from === to) return steps;
  if (!to) return [];
  return steps.map((step) => {
    const found = from.findIndex((each) => each >= step);
    const i = found < 0 ? from.length - 1 : Math.max(found, 1);
    return to[i - 1] + ((to[i] - to[i - 1]) * (step - from[i - 1])) / (from[i] - from[i - 1]);
  });
}

// Symbols along the top edge, with a line down from all but the saves.
function marks(inLegend) {
  return runs.flatMap((run) => run.marks.map((mark) => ({
    ...mark,
    x: along(run, mark.x),
    // These share their step with a save or a restart.
    y: mark.x.map(() => ({ pause: 0.9, control: 0.83 })[mark.name] ?? 0.97),
    yaxis: "y2",
    mode: "markers",
    text: mark.text.map((text, i) => `${run.name}, step ${mark.x[i]}: ${text}`),
    hoverinfo: "text",
    showlegend: inLegend,
    error_y: {
      visible: !["save", "skipped"].includes(mark.name),
      type: "constant", symmetric: false, value: 0, valueminus: 1,
      width: 0, thickness: 0.6, color: mark.marker.color,
    },
  })));
}

function scale(chart, index) {
  if (chart.bars) return { type: "category", autorange: "reversed", showticklabels: runs.length > 1 };
  if (chart.traces[0].stackgroup) return {};
  const values = chart.traces.flatMap((trace) => trace.y);
  const low = Math.min(...values), high = Math.max(...values);
  const exponentformat = high < 1000 ? "e" : "SI";
  if (chart.log) return { exponentformat, type: "log", minorloglabels: "complete" };
  // From zero, so that noise looks small and a constant can be read, with room for the marks.
  return index && low >= 0 && high > 0 ? { exponentformat, range: [0, 1.15 * high] } : { exponentformat };
}

// A few points are shown in their places within the whole run.
function whole(chart) {
  if (!chart.sparse) return {};
  const end = Math.max(...runs.map((run) => run.axes[axis.value]?.at(-1) ?? 0));
  return { autorangeoptions: { include: [0, end] } };
}

function draw(chart, index) {
  const own = chart.traces.map((trace) => chart.bars ? { ...trace } : {
    ...trace,
    x: along(runs[trace.run], trace.x),
    customdata: trace.x,
    hovertemplate: `step %{customdata:,}: %{y}${trace.text ? "<br>%{text}" : ""}`,
  });
  const traces = chart.bars ? own : [...own, ...marks(index === 0)];
  const listed = new Set([""]);
  for (const trace of traces) {
    trace.legendgroup = trace.name;
    trace.showlegend = trace.showlegend !== false && trace.x.length > 0 && !listed.has(trace.name);
    if (trace.showlegend) listed.add(trace.name);
  }
  const style = { gridcolor: "#eef2f6", zeroline: false, automargin: true, exponentformat: "SI" };
  const title = { step: "step", work: unit, time: timeUnit }[axis.value];
  // On a phone, the legend of many runs takes a line for each.
  const legendRoom = innerWidth < 520 && listed.size > 6 ? 130 : 0;
  return Plotly.react(chart.element, traces, {
    height: chart.bars ? Math.max(250, 100 + 24 * runs.length) : (index ? 250 : 330) + legendRoom,
    margin: { l: 50, r: 10, t: 28, b: 36 },
    font: { family: "system-ui, sans-serif", size: 11, color: "#475569" },
    showlegend: listed.size > 1,
    // With a revision that never changes, a hidden curve stays hidden on another axis.
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal", uirevision: 1 },
    hoverlabel: { namelength: -1 },
    barmode: "stack",
    bargap: 0.5,
    xaxis: { ...style, title: { text: chart.bars ? "" : title, standoff: 4 }, ...whole(chart) },
    yaxis: { ...style, ...scale(chart, index), ticklabelstandoff: 4 },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  }, config);
}

// Values of different kinds stay in their groups, and blanks stay last, in either direction.
function sortRuns(head) {
  const was = head.getAttribute("aria-sort");
  const order = was ? (was === "ascending" ? "descending" : "ascending") : head.dataset.first;
  for (const other of head.parentElement.cells) other.removeAttribute("aria-sort");
  head.setAttribute("aria-sort", order);
  const sign = order === "ascending" ? 1 : -1, body = document.querySelector("#runs tbody");
  const key = (row) => ({ group: bestFirst.length, place: 0, ...row.cells[head.cellIndex].dataset });
  body.append(...[...bestFirst].sort(
    (a, b) => key(a).group - key(b).group || sign * (key(a).place - key(b).place),
  ));
}

const bestFirst = [...document.querySelectorAll("#runs tbody tr")];
for (const head of document.querySelectorAll("#runs th"))
  head.addEventListener("click", () => sortRuns(head));

charts.forEach((chart, index) => {
  const card = document.getElementById("charts").appendChild(document.createElement("section"));
  card.className = index ? "card" : "card wide";
  card.appendChild(document.createElement("h2")).textContent = chart.title;
  chart.element = card.appendChild(document.createElement("div"));
});
for (const option of axis.options) option.disabled = !runs.some((run) => run.axes[option.value]);
axis.addEventListener("change", () => {
  const names = runs.filter((run) => !run.axes[axis.value]).map((run) => run.name);
  // The names are markup already.
  document.getElementById("left-out").innerHTML =
    names.length ? `Left out, for steps that the log lacks or did not count: ${names.join(", ")}` : "";
  charts.forEach(draw);
});
Promise.all(charts.map(draw)).then(() => (document.body.dataset.drawn = charts.length));
