"use strict";

// The filter and the chosen problem are all the state. It is kept in the history, and each list and chart follows it.

const box = document.getElementById("filter");
const list = document.getElementById("problem");
const tables = [...document.querySelectorAll("table")];
const first = Object.keys(data.parameters ?? data.searches ?? data.problems)[0];
let state = { filter: "", problem: first };

// Filtering

function wordsOf(row) {
  const headings = row.closest("table").tHead.rows[0].cells;
  // A mark is found by its column's name, as in "stale". Figures are not searched, and a config is by its stored name.
  const text = (cell, at) => (["stale", "interpreted", "noisy", "wrong"].includes(headings[at].dataset.name) && cell.textContent ? `${headings[at].dataset.name} ` : "") + cell.textContent;
  return (row.words ??= [...row.cells].map((cell, at) => ("v" in cell.dataset || cell.matches(".config") ? "" : text(cell, at))).join(" ").toLowerCase());
}

const isOfName = (row) => !row.querySelector("span").textContent;
const nameOf = (row) => row.querySelector("b").textContent;
const allRows = tables.flatMap((table) => [...table.tBodies[0].rows]);
for (const each of Object.values(data.problems)) each.words = `${each.title} ${each.words}`.toLowerCase();
for (const row of document.querySelectorAll(":not(#refusals-table) > .scroll tr[data-id]")) data.problems[row.dataset.id].words += ` ${wordsOf(row)}`;

// A word matches whole: M=128 is not in BLOCK_M=128, and 7x7 is in 128x7x7x768 but not in 128x197x768.
// A word of letters that is nowhere whole matches as a part, as it does while it is being typed.
function matcher(word) {
  const [before, after] = [/^\d/.test(word) ? "[\\da-wyz_]" : "\\w", /\d$/.test(word) ? "\\d" : "\\w"];
  const edged = (pattern, edge) => (/\w/.test(edge) ? pattern : "");
  const whole = new RegExp(edged(`(?<!${before})`, word[0]) + word.replace(/\W/g, "\\$&") + edged(`(?!${after})`, word.at(-1)));
  if (/^#?\d+$/.test(word)) return (title) => whole.test(title); // #7 finds that problem alone
  const isWhole = /[\d=]/.test(word) || [...Object.values(data.problems).map((each) => each.words), ...allRows.map(wordsOf)].some((text) => whole.test(text));
  return (_, text) => (isWhole ? whole.test(text) : text.includes(word));
}

// A filter that is all of a name finds that name alone.
function filterOf(text) {
  if (allRows.some((row) => nameOf(row) === text)) return (name) => name === text;
  const matchers = text.toLowerCase().split(/\s+/).filter(Boolean).map(matcher);
  return (_, title, words) => matchers.every((matches) => matches(title, words));
}

let rendered = "";
function render() {
  const matches = filterOf(state.filter);
  const kept = Object.entries(data.problems).filter(([, each]) => matches(each.name, each.title, each.words));
  const shown = new Set(kept.map(([id]) => id));
  const names = new Set(kept.map(([, each]) => each.name));
  const chosen = shown.has(state.problem) ? state.problem : kept[0]?.[0];
  if (box.value !== state.filter) box.value = state.filter;
  list.replaceChildren(...kept.map(([id, each]) => new Option(each.title, id, false, id === chosen)));
  for (const table of tables) {
    const rows = [...table.tBodies[0].rows];
    for (const row of rows) {
      const isKept = row.dataset.id ? shown.has(row.dataset.id) : isOfName(row) && names.has(nameOf(row));
      row.hidden = !isKept && !matches(nameOf(row), row.cells[0].textContent, wordsOf(row));
      row.classList.toggle("chosen", Boolean(chosen) && row.dataset.id === chosen);
    }
    const count = rows.filter((row) => !row.hidden).length;
    const details = table.closest("details");
    details.querySelector("output").value = `${count.toLocaleString("en")} of ${rows.length.toLocaleString("en")}`;
    if (state.filter !== rendered) {
      details.open ||= count > 0 && !kept.length; // what was found is in this table alone
      table.parentNode.scrollTop = 0;
    }
    giveTabStop(table);
  }
  rendered = state.filter;
  drawCharts(shown, chosen, choose);
}

function choose(problem) {
  if (problem === state.problem) return;
  history.pushState((state = { ...state, problem }), "");
  render();
}

// Tables

const visibleRows = (table) => [...table.tBodies[0].rows].filter((row) => !row.hidden);

// Tab stops at one row of a table, and the arrow keys reach the others.
function giveTabStop(table, row) {
  const rows = visibleRows(table);
  const stop = row ?? rows.find((each) => each === document.activeElement) ?? rows[0];
  for (const each of table.tBodies[0].rows) for (const part of [each, ...each.querySelectorAll("button")]) part.tabIndex = each === stop ? 0 : -1;
}

function open(row) {
  row.classList.toggle("opened");
  if (row.dataset.id) choose(row.dataset.id);
  else if (isOfName(row)) {
    history.pushState((state = { ...state, filter: nameOf(row) }), "");
    render();
  }
}

// This also works where the page is served without HTTPS, unlike `navigator.clipboard`.
function copy(button) {
  getSelection().selectAllChildren(button.parentNode.querySelector("code"));
  document.querySelector(".copied")?.classList.remove("copied");
  button.classList.toggle("copied", document.execCommand("copy"));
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
  table.parentNode.scrollTop = 0;
  giveTabStop(table);
}

for (const table of tables) {
  for (const heading of table.tHead.rows[0].cells) heading.addEventListener("click", () => sort(table, heading));
  table.tBodies[0].addEventListener("click", ({ target }) => (target.matches("button") ? copy(target) : getSelection().toString() || open(target.closest("tr"))));
  table.tBodies[0].addEventListener("keydown", (event) => {
    if (!event.target.matches("tr")) return;
    const rows = visibleRows(table);
    const at = rows.indexOf(event.target);
    const next = { ArrowDown: rows[at + 1], ArrowUp: rows[at - 1], Home: rows[0], End: rows.at(-1) }[event.key];
    if (next) {
      giveTabStop(table, next);
      next.focus();
    } else if (["Enter", " "].includes(event.key)) open(event.target);
    else return;
    event.preventDefault();
  });
}

// The controls, the history and the window

let typing;
box.addEventListener("input", () => {
  const number = box.value.trim().replace(/^#/, "");
  state = { filter: box.value, problem: Object.hasOwn(data.problems, number) ? number : state.problem };
  history.replaceState(state, "");
  clearTimeout(typing);
  typing = setTimeout(render, 120);
});
list.addEventListener("change", () => choose(list.value));

// A link to a section makes an entry with no state, which keeps the present one.
function restore() {
  history.replaceState((state = history.state ?? state), "");
  render();
}
addEventListener("popstate", restore);
for (const media of [narrow, touch, matchMedia("(prefers-color-scheme: dark)")]) media.addEventListener("change", render);
restore();
