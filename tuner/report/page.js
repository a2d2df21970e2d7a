"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const ink = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const COLOURS = ["#2f7ed8", "#e8710a", "#1a9e77", "#c0408f", "#8064d9", "#b59a00", "#17a2b8", "#d64545"];

// Tables

function filter(table, input, output) {
  const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
  const headings = [...table.tHead.rows[0].cells].map((cell) => cell.dataset.name);
  const rows = [...table.tBodies[0].rows];
  // A mark is found by its column's name too, as in "stale".
  const marks = headings.map((name) => (["stale", "interpreted", "wrong"].includes(name) ? ` ${name}` : ""));
  const text = (row) => (row.words ??= [...row.cells].map((cell, at) => cell.textContent && cell.textContent + marks[at]).join(" ").toLowerCase());
  for (const row of rows) row.hidden = !words.every((word) => text(row).includes(word));
  output.value = `${rows.filter((row) => !row.hidden).length.toLocaleString("en")} of ${rows.length.toLocaleString("en")}`;
}

function sort(table, heading) {
  const direction = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = direction > 0 ? "ascending" : "descending";
  const texts = new Intl.Collator("en", { numeric: true });
  const order = "number" in heading.dataset ? (a, b) => a.dataset.v - b.dataset.v : (a, b) => texts.compare(a.textContent, b.textContent);
  const cells = [...table.tBodies[0].rows].map((row) => row.cells[heading.cellIndex]);
  cells.sort((a, b) => !a.textContent - !b.textContent || direction * order(a, b) || 0);
  for (const cell of cells) table.tBodies[0].append(cell.parentNode);
}

for (const details of document.querySelectorAll("details")) {
  const [table, input, output] = ["table", "input", "output"].map((tag) => details.querySelector(tag));
  input.addEventListener("input", () => filter(table, input, output));
  for (const heading of table.tHead.rows[0].cells) heading.addEventListener("click", () => sort(table, heading));
  table.tBodies[0].addEventListener("click", ({ target }) => {
    const row = target.closest("tr");
    if (!row || getSelection().toString()) return;
    row.classList.toggle("opened");
    if (row.dataset.id) choose(row.dataset.id);
  });
  filter(table, input, output);
}

// Charts

// Plotly reads tags and entities in any text.
const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const figures = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
const axis = (title, more) => ({ title: { text: plain(title) }, gridcolor: ink("line"), zeroline: false, automargin: true, ...more });
const logarithmic = (title) => axis(title, { type: "log", tickformat: ",~r", nticks: 6 });
const roof = (name, x, y) => ({ name, x, y, mode: "lines", line: { color: ink("faint"), dash: "dash", width: 1.5 }, hoverinfo: "name" });

function draw(section, caption, traces, layout) {
  const figure = document.querySelector(`#${section} .charts`).appendChild(document.createElement("figure"));
  figure.appendChild(document.createElement("figcaption")).textContent = caption;
  if (!traces) return null;
  const chart = figure.appendChild(document.createElement("div"));
  const look = {
    font: { color: ink("ink"), family: "system-ui, sans-serif" },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    margin: { l: 60, r: 20, t: 10, b: 50 },
    hovermode: "closest",
    hoverlabel: { namelength: -1 },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
  };
  Plotly.newPlot(chart, traces, { ...look, ...layout }, { displayModeBar: false, responsive: true });
  return chart;
}

function clear(section) {
  const charts = document.querySelector(`#${section} .charts`);
  for (const chart of charts.querySelectorAll(".js-plotly-plot")) Plotly.purge(chart);
  charts.replaceChildren();
}

function drawRoofline({ device, memory, memory_is_known, arithmetic, operations }) {
  const dots = (x, y) =>
    operations
      .map((each, at) => {
        const kept = (values) => values.filter((_, n) => each[x][n] > 0);
        const share = (n) => (each.share_of_ceiling[n] ? `<br>${Math.round(100 * each.share_of_ceiling[n])}% of its ceiling` : "");
        return {
          name: plain(each.name),
          x: kept(each[x]),
          y: kept(each[y]),
          customdata: kept(each.id),
          text: kept(each.id.map((id, n) => plain(data.titles[id]) + share(n))),
          mode: "markers",
          marker: { color: COLOURS[at % COLOURS.length], size: 9, opacity: 0.8 },
          hoverinfo: "text+y",
          showlegend: operations.length <= COLOURS.length,
        };
      })
      .filter((trace) => trace.x.length);
  const span = (traces) => {
    const xs = traces.flatMap((trace) => trace.x).sort((a, b) => a - b);
    return [xs[0] / 2, xs.at(-1) * 2];
  };
  const rate = memory && `memory, ${memory_is_known ? "" : "at least "}${figures(memory)} GB/s`;
  const show = (caption, traces, xaxis, yaxis) =>
    draw("roofline", caption, traces, { xaxis, yaxis, showlegend: true }).on("plotly_click", ({ points: [{ customdata }] }) => customdata && choose(customdata));

  const byWork = dots("flop_per_byte", "gflop_per_s");
  if (byWork.length) {
    const [least, most] = span(byWork);
    const ridge = arithmetic.length ? arithmetic.at(-1) / memory : most;
    if (memory) byWork.push(roof(rate, [least, ridge], [least * memory, ridge * memory]));
    for (const flat of arithmetic) byWork.push(roof(`arithmetic, ${figures(flat / 1000)} TFLOP/s`, [flat / memory, most], [flat, flat]));
    show(`The roofline of ${device}. It lacks the problems that state no FLOPs.`, byWork, logarithmic("FLOP a byte"), logarithmic("GFLOP/s"));
  }
  const bySize = dots("mib", "gb_per_s");
  if (bySize.length) {
    if (memory) bySize.push(roof(rate, span(bySize), [memory, memory]));
    show(`Bandwidth against size on ${device}. A small problem is bound by latency.`, bySize, logarithmic("MiB"), axis("GB/s", { rangemode: "tozero" }));
  }
}

function drawSearch(search) {
  clear("searches");
  if (!search?.time.some(Boolean)) return draw("searches", "This problem has no timed trial.");
  let least = Infinity;
  const best = search.time.map((time) => ((least = Math.min(least, time ?? least)) < Infinity ? least : null));
  for (const [name, x] of [["trials", search.trial], ["seconds", search.seconds]]) {
    const traces = [
      { name: "a trial", x, y: search.time, mode: "markers", marker: { color: ink("faint"), size: 5, opacity: 0.55 } },
      { name: "best so far", x, y: best, mode: "lines", line: { color: COLOURS[0], shape: "hv", width: 2.5 } },
    ];
    if (search.floor) traces.push(roof("at the ceiling", [0, x.at(-1)], [search.floor, search.floor]));
    draw("searches", `Best time against ${name}.`, traces, { xaxis: axis(name, { rangemode: "tozero" }), yaxis: logarithmic("µs") });
  }
}

function drawParameters(found) {
  clear("parameters");
  if (!found) return draw("parameters", "This problem's search has too few trials, or is outside the sample; --only TEXT narrows a report.");
  const ticks = (title, labels, more) => axis(title, { tickvals: labels.map((_, at) => at), ticktext: labels.map(plain), showgrid: false, ...more });
  const bars = { type: "bar", orientation: "h", x: found.importances, marker: { color: COLOURS[0] }, hoverinfo: "x" };
  const whose = found.own ? "in this search" : "averaged over a sample of its searches";
  draw("parameters", `Importances for the speed of the family ${found.family}, ${whose}.`, [bars], {
    xaxis: axis("importance", { tickformat: ".0%" }),
    yaxis: ticks("", found.names, { autorange: "reversed" }),
  });
  const [across, down] = found.axes;
  const best = Math.min(...found.cells.map(([, , time]) => time));
  const grid = (value) => {
    const rows = down.values.map(() => across.values.map(() => null));
    for (const [x, y, time] of found.cells) rows[y][x] = value(time);
    return rows;
  };
  const map = {
    type: "heatmap",
    z: grid((time) => best / time),
    text: grid(figures).map((row) => row.map((text) => text ?? "")),
    texttemplate: "%{text}",
    hovertemplate: "%{text} µs, %{z:.0%} of the best speed<extra></extra>",
    hoverongaps: false,
    colorscale: "Viridis",
    colorbar: { title: { text: "of the best speed", side: "right" }, tickformat: ".0%", thickness: 12 },
    xgap: 2,
    ygap: 2,
  };
  draw("parameters", "The best microseconds for each pair of values of the top two. A gap has no timed trial.", [map], {
    xaxis: ticks(across.name, across.values),
    yaxis: ticks(down.name, down.values),
  });
}

// The problem that the charts of one search show: chosen from a list, in a table or on a roofline.

function choose(id) {
  for (const row of document.querySelectorAll("tr.chosen")) row.classList.remove("chosen");
  for (const row of document.querySelectorAll(`:is(#gains, #roofline, #searches) tr[data-id="${id}"]`)) row.classList.add("chosen");
  for (const select of document.querySelectorAll("select")) select.value = id;
  if (data.searches) drawSearch(data.searches[id]);
  if (data.parameters) drawParameters(data.parameters[id]);
}

for (const select of document.querySelectorAll("select")) {
  for (const [id, title] of Object.entries(data.titles)) select.add(new Option(title, id));
  select.addEventListener("change", () => choose(select.value));
}
data.roofline?.forEach(drawRoofline);
if (data.searches) choose(Object.keys(data.parameters ?? data.searches)[0]);
