"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#2f7ed8", "#e8710a", "#1a9e77", "#c0408f", "#8064d9", "#b59a00", "#17a2b8", "#d64545", "#7a8b2a", "#96603a", "#e377c2", "#6b7b8c"];
const narrow = matchMedia("(max-width: 48rem)");
const touch = matchMedia("(any-pointer: coarse)");

const ink = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// Plotly reads tags and entities in any text, and wraps none.
const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const cut = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
function wrapped(text) {
  const width = narrow.matches ? 20 : 44;
  const lines = cut(text, 6 * width).match(new RegExp(`\\S.{0,${width - 1}}(?=\\s|$)|\\S{${width}}`, "g"));
  return lines.map(plain).join("<br>");
}
const figures = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
const percent = (share) => `${Math.round(100 * share)}%`;

function axis(title, more) {
  const fixedrange = narrow.matches || touch.matches; // so that a swipe scrolls the page
  return { title: { text: plain(cut(title, 32)) }, gridcolor: ink("line"), zeroline: false, automargin: true, fixedrange, nticks: narrow.matches ? 4 : 7, ...more };
}

// Plotly's own ticks on a logarithmic axis label each digit, and overprint.
function logarithmic(title, values) {
  const finite = values.filter((value) => value > 0);
  const [least, most] = [Math.min(...finite), Math.max(...finite)].map(Math.log10);
  const more = { type: "log", tickformat: most > 4 ? "~s" : ",~r" };
  if (most - least < 1) return axis(title, { tickformat: ",~r" });
  const decades = Array.from({ length: Math.ceil(most) - Math.floor(least) + 1 }, (_, at) => 10 ** (Math.floor(least) + at));
  const tickvals = decades.flatMap((each) => (most - least < 2.5 ? [each, 3 * each] : [each]));
  return axis(title, { ...more, tickvals: tickvals.filter((_, at) => at % Math.ceil(tickvals.length / 7) === 0) });
}

const roof = (name, x, y) => ({ name, x, y, mode: "lines", line: { color: ink("faint"), dash: "dash", width: 1.5 }, hoverinfo: "skip" });

function draw(section, caption, traces, layout) {
  const figure = document.querySelector(`#${section} .charts`).appendChild(document.createElement("figure"));
  figure.appendChild(document.createElement("figcaption")).textContent = caption;
  if (!traces) return null;
  const chart = figure.appendChild(document.createElement("div"));
  if (narrow.matches) chart.style.height = `${320 + 20 * traces.filter((trace) => trace.name && trace.showlegend !== false).length}px`;
  const look = {
    font: { color: ink("ink"), family: "system-ui, sans-serif", size: 12 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    margin: { l: 50, r: 12, t: 10, b: 50 },
    hovermode: "closest",
    dragmode: narrow.matches || touch.matches ? false : "zoom",
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", maxheight: 400 },
  };
  Plotly.newPlot(chart, traces, { ...look, ...layout }, { displayModeBar: false, responsive: true });
  return chart;
}

function clear(section) {
  const charts = document.querySelector(`#${section} .charts`);
  for (const chart of charts.querySelectorAll(".js-plotly-plot")) Plotly.purge(chart);
  charts.replaceChildren();
}

function drawRoofline({ device, memory, memory_is_known, arithmetic, operations }, shown, chosen, choose) {
  const fields = ["id", "bound", "mib", "flop_per_byte", "gflop_per_s", "gb_per_s", "share_of_ceiling", "ceiling_gb_per_s"];
  const groups = operations.map((each) => each.id.map((_, at) => Object.fromEntries(fields.map((name) => [name, each[name][at]]))));
  const own = groups.flat().find((point) => String(point.id) === chosen);
  const reached = (point) => (point.share_of_ceiling ? `${percent(point.share_of_ceiling)} of its ceiling` : "no ceiling");
  const rate = memory && `memory, ${memory_is_known ? "" : "at least "}${figures(memory)} GB/s`;

  // `limit` gives a point's own ceiling on the y axis, and `roofs` the lines over a span of x.
  function show(caption, x, y, titles, limit, roofs) {
    const all = groups.flat().filter((point) => point[x] > 0);
    const traces = groups.flatMap((group, at) => {
      const points = group.filter((point) => point[x] > 0 && shown.has(String(point.id)));
      const series = (name) => points.map((point) => point[name]);
      const text = points.map((point) => `${wrapped(data.problems[point.id].title)}<br>${reached(point)}`);
      const marker = { color: COLOURS[at % COLOURS.length], size: 9, opacity: 0.75 };
      const look = { mode: "markers", marker, hoverinfo: "text", showlegend: groups.length <= COLOURS.length };
      return points.length ? [{ name: plain(cut(operations[at].name, 30)), x: series(x), y: series(y), customdata: series("id"), text, ...look }] : [];
    });
    if (!traces.length) return;
    const span = [Math.min(...all.map((point) => point[x])) / 2, Math.max(...all.map((point) => point[x])) * 2];
    traces.push(...roofs(span));
    const xaxis = logarithmic(titles[0], span);
    const yaxis = y === "gb_per_s" ? axis(titles[1], { rangemode: "tozero" }) : logarithmic(titles[1], traces.flatMap((trace) => trace.y));
    const annotations = [];
    if (own?.[x] > 0) {
      const accent = { color: ink("ink"), width: 2.5 };
      const quiet = { hoverinfo: "skip", showlegend: false };
      traces.push({ uid: "chosen", x: [own[x]], y: [own[y]], mode: "markers", marker: { symbol: "circle-open", size: 18, color: ink("ink"), line: accent }, ...quiet });
      if (own.ceiling_gb_per_s) {
        const xs = [own[x] / 2, own[x] * 2];
        const name = `the roof of #${own.id}${own.bound ? `: ${own.bound}` : ""}`;
        traces.push({ name, x: xs, y: xs.map((at) => limit(own, at)), mode: "lines", line: accent, hoverinfo: "skip" });
      }
      const place = (kind, value) => (kind.type === "log" ? Math.log10(value) : value);
      const isLeft = place(xaxis, own[x]) < (place(xaxis, span[0]) + place(xaxis, span[1])) / 2;
      const isLow = place(yaxis, own[y]) < (place(yaxis, Math.min(...all.map((point) => point[y]))) + place(yaxis, Math.max(...all.map((point) => point[y])))) / 2;
      const label = { text: wrapped(cut(data.problems[own.id].title, 80)), bgcolor: ink("paper"), bordercolor: ink("line"), arrowcolor: ink("ink"), standoff: 9 };
      annotations.push({ x: place(xaxis, own[x]), y: place(yaxis, own[y]), ax: isLeft ? 20 : -20, ay: isLow ? -60 : 60, xanchor: isLeft ? "left" : "right", ...label });
      caption += ` #${own.id} is ringed. It ${own.share_of_ceiling ? "reaches" : "has"} ${reached(own)}${own.bound ? `, which is set by ${own.bound}` : ""}.`;
    }
    draw("roofline", caption, traces, { xaxis, yaxis, annotations, showlegend: true }).on("plotly_click", ({ points: [{ customdata }] }) => customdata && choose(String(customdata)));
  }

  const byWork = (point, at) => point.ceiling_gb_per_s * (point.bound === "arithmetic" ? point.flop_per_byte : at);
  show(`The roofline of ${device}, for the problems that state their FLOPs.`, "flop_per_byte", "gflop_per_s", ["FLOP a byte", "GFLOP/s"], byWork, ([least, most]) => {
    const ridge = arithmetic.length ? arithmetic.at(-1) / memory : most;
    const flats = arithmetic.map((flat) => roof(`arithmetic, ${figures(flat / 1000)} TFLOP/s`, [flat / memory, most], [flat, flat]));
    return memory ? [roof(rate, [least, ridge], [least * memory, ridge * memory]), ...flats] : [];
  });
  const flat = (span) => (memory ? [roof(rate, span, [memory, memory])] : []);
  show(`Bandwidth against size on ${device}. A small problem is bound by latency.`, "mib", "gb_per_s", ["MiB", "GB/s"], (point) => point.ceiling_gb_per_s, flat);
}

function drawSearch(search, { title, no_chart }) {
  if (!search?.time.some(Boolean)) return draw("searches", `${title} ${search ? "has no timed trial" : no_chart}.`);
  let least = Infinity;
  const best = search.time.map((time) => ((least = Math.min(least, time ?? least)) < Infinity ? least : null));
  for (const [name, x] of [["trials", search.trial], ["seconds", search.seconds]]) {
    const hovertemplate = "%{y:.2f}x<extra></extra>";
    const traces = [
      { name: "a trial", x, y: search.time, mode: "markers", marker: { color: ink("faint"), size: 6, opacity: 0.6 }, hovertemplate },
      { name: "best so far", x, y: best, mode: "lines", line: { color: COLOURS[0], shape: "hv", width: 2.5 }, hovertemplate },
    ];
    if (search.floor) traces.push(roof("the ceiling", [0, x.at(-1)], [search.floor, search.floor]));
    const yaxis = logarithmic("time over the best", traces.flatMap((trace) => trace.y));
    draw("searches", `${title}: the search against ${name}.`, traces, { xaxis: axis(name, { rangemode: "tozero" }), yaxis });
  }
}

function drawParameters(found, { title, no_chart }) {
  if (!found) return draw("parameters", `${title} ${no_chart}.`);
  const ticks = (title, labels, more) => {
    const every = Math.ceil(labels.length / (narrow.matches && !more ? 8 : 20));
    const tickvals = labels.map((_, at) => at).filter((at) => at % every === 0);
    return axis(title, { tickvals, ticktext: tickvals.map((at) => plain(cut(labels[at], narrow.matches ? 14 : 28))), showgrid: false, ...more });
  };
  const bars = { type: "bar", orientation: "h", x: found.importances, marker: { color: COLOURS[0] }, hoverinfo: "x" };
  const whose = found.own ? "in this search" : "averaged over a sample of this kernel's searches";
  draw("parameters", `${title}: each parameter's share in the differences of speed, ${whose}.`, [bars], {
    xaxis: axis("importance", { tickformat: ".0%" }),
    yaxis: ticks("", found.names, { autorange: "reversed" }),
  });
  const [across, down] = found.axes;
  const z = down.values.map(() => across.values.map(() => null));
  for (const [x, y, share] of found.cells) z[y][x] = share;
  const fits = across.values.length <= (narrow.matches ? 6 : 12) && down.values.length <= 14;
  const map = {
    type: "heatmap",
    z,
    text: z.map((row) => row.map((share) => (share === null ? "" : percent(share)))),
    texttemplate: fits ? "%{text}" : "",
    hovertemplate: "%{text} of the<br>best speed<extra></extra>",
    hoverongaps: false,
    colorscale: "Viridis",
    showscale: !fits,
    colorbar: { tickformat: ".0%", thickness: 10 },
    xgap: 2,
    ygap: 2,
  };
  draw("parameters", "The share of the best speed for each pair of values of the top two. A gap has no timed trial.", [map], {
    xaxis: ticks(across.name, across.values),
    yaxis: ticks(down.name, down.values, {}),
  });
}

// `shown` are the ids that the filter keeps. `chosen` is one of them, or undefined.
function drawCharts(shown, chosen, choose) {
  const sections = ["roofline", "searches", "parameters"].filter((name) => data[name]);
  const [left, top] = [scrollX, scrollY];
  sections.forEach(clear);
  if (!chosen) return sections.forEach((name) => draw(name, "No problem matches the filter."));
  data.roofline?.forEach((each) => drawRoofline(each, shown, chosen, choose));
  if (data.searches) drawSearch(data.searches[chosen], data.problems[chosen]);
  if (data.parameters) drawParameters(data.parameters[chosen], data.problems[chosen]);
  scrollTo(left, top);
}
