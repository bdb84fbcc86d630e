"use strict";

const PAGE = 200;
const OUTCOMES = ["passed", "wrong", "unsupported", "error", "crashed", "timeout", "invalid", "skipped"];
const CHANGES = ["regressed", "fixed", "changed", "added", "removed"];
const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', "#x27": "'" };
const all = (selector, root = document) => Array.from(root.querySelectorAll(selector));
const byId = (id) => document.getElementById(id);
const unescaped = (markup) => markup.replace(/&(amp|lt|gt|quot|#x27);/g, (_, name) => ENTITIES[name]);

// Cases are kept as their markup, and only those on show become elements.
const cases = (byId("shown").innerHTML + byId("rest").textContent)
  .split(/(?=<details class="case")/)
  .filter((markup) => markup.startsWith("<details"))
  .map((markup) => {
    const [, tags, outcomes] = markup.match(/data-tags="(.*?)" data-outcomes="(.*?)"/);
    return { markup, tags: tags.split(","), outcomes: outcomes.split(",") };
  });

// All that the reader has chosen. It is kept in the URL, after the #.
let choices = new URLSearchParams(location.hash.slice(1));

function searchable(each) {
  const told = /<(?:code|dd[^>]*|p|pre)>(.*?)<\/(?:code|dd|p|pre)>/gs;
  each.text ??= unescaped(
    Array.from(each.markup.matchAll(told), (found) => found[1].replace(/<.*?>/g, "")).join("\n"),
  ).toLowerCase();
  return each.text;
}

function hasFacet(each, choice) {
  const cut = choice.indexOf(":");
  const start = each.markup.indexOf(`<dd data-facet="${choice.slice(0, cut)}">`);
  if (start < 0) return false;
  const values = each.markup.slice(start, each.markup.indexOf("</dd>", start)).matchAll(/<i>(.*?)<\/i>/gs);
  return Array.from(values).some((found) => unescaped(found[1]) === choice.slice(cut + 1));
}

// Outcomes are alternatives, and so are changes. All other filters narrow one another.
function caseFilter() {
  const tags = choices.getAll("tag");
  const outcomes = tags.filter((tag) => OUTCOMES.includes(tag));
  const changes = tags.filter((tag) => CHANGES.includes(tag));
  const others = tags.filter((tag) => !outcomes.includes(tag) && !changes.includes(tag));
  const words = (choices.get("search") ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  const run = choices.get("run");
  const facets = choices.getAll("facet");
  const hasOne = (wanted, present) => !wanted.length || wanted.some((tag) => present.includes(tag));
  return (each) =>
    (!run || each.outcomes[run]) &&
    hasOne(outcomes, run ? [each.outcomes[run]] : each.tags) &&
    hasOne(changes, each.tags) &&
    others.every((tag) => each.tags.includes(tag)) &&
    facets.every((facet) => hasFacet(each, facet)) &&
    words.every((word) => searchable(each).includes(word));
}

let limit = PAGE;

function showCases() {
  const matches = cases.filter(caseFilter());
  const more = Math.min(matches.length, limit * 10);
  byId("shown").innerHTML = matches.slice(0, limit).map((each) => each.markup).join("");
  byId("count").textContent = matches.length === cases.length ? cases.length : `${matches.length} of ${cases.length}`;
  byId("none").hidden = matches.length > 0;
  byId("more").hidden = matches.length <= limit;
  byId("more").textContent = more === matches.length ? `Show all ${more}` : `Show ${more}`;
}

function showFacets() {
  const chips = choices.getAll("facet").map((facet) => {
    const chip = document.createElement("button");
    chip.textContent = facet.replace(":", ": ");
    chip.title = "Remove this filter";
    chip.onclick = () => choose(() => choices.delete("facet", facet));
    return chip;
  });
  byId("facets").replaceChildren(...chips);
}

function show() {
  const tab = choices.get("rates") ?? document.querySelector("[data-tab]")?.dataset.tab;
  const columns = choices.get("columns") ?? "Element type";
  const run = choices.get("run") ?? "";
  for (const each of all("[data-tab]")) each.setAttribute("aria-pressed", each.dataset.tab === tab);
  for (const each of all("button[data-columns]")) each.setAttribute("aria-pressed", each.dataset.columns === columns);
  for (const each of all("[data-tag]")) each.setAttribute("aria-pressed", choices.has("tag", each.dataset.tag));
  for (const panel of all(".rates")) panel.hidden = panel.dataset.facet !== tab;
  for (const panel of all(".matrix")) {
    panel.hidden = panel.dataset.columns !== columns || panel.dataset.run !== (run || "0");
  }
  if (byId("run")) byId("run").value = run;
  byId("search").value = choices.get("search") ?? "";
  showFacets();
  showCases();
}

function choose(change) {
  change();
  for (const name of ["search", "run"]) choices.delete(name, "");
  history.replaceState(null, "", `#${choices}`);
  limit = PAGE;
  show();
}

function setFacet(name, value) {
  for (const facet of choices.getAll("facet")) {
    if (facet.startsWith(`${name}:`)) choices.delete("facet", facet);
  }
  choices.append("facet", `${name}:${value}`);
}

function makeSortable(panel) {
  const headers = all("thead th", panel);
  const byName = all("tbody tr", panel);
  headers[0].setAttribute("aria-sort", "ascending");
  headers.forEach((header, column) => {
    header.onclick = () => {
      const descending = header.getAttribute("aria-sort") === "ascending";
      const rate = (row) => Number(row.cells[column].dataset.rate ?? 0);
      const rows = byName.slice().sort((first, second) => rate(first) - rate(second));
      for (const other of headers) other.removeAttribute("aria-sort");
      header.setAttribute("aria-sort", descending ? "descending" : "ascending");
      panel.querySelector("tbody").append(...(descending ? rows.reverse() : rows));
      panel.scrollTop = 0;
    };
  });
}

for (const panel of all(".rates")) {
  makeSortable(panel);
  for (const button of all("tbody button", panel)) {
    button.onclick = () => {
      choose(() => setFacet(panel.dataset.facet, button.textContent));
      byId("cases").scrollIntoView();
    };
  }
}
for (const panel of all(".matrix")) {
  panel.onclick = ({ target }) => {
    const cell = target.closest("td[class]");
    if (!cell) return;
    choose(() => {
      setFacet("Operator", cell.parentElement.cells[0].textContent);
      setFacet(panel.dataset.columns, panel.querySelector("thead tr").cells[cell.cellIndex].textContent);
    });
    byId("cases").scrollIntoView();
  };
}
for (const tab of all("[data-tab]")) tab.onclick = () => choose(() => choices.set("rates", tab.dataset.tab));
for (const tab of all("button[data-columns]")) {
  tab.onclick = () => choose(() => choices.set("columns", tab.dataset.columns));
}
for (const button of all("[data-tag]")) {
  const tag = button.dataset.tag;
  button.onclick = () => choose(() => (choices.has("tag", tag) ? choices.delete("tag", tag) : choices.append("tag", tag)));
}
byId("more").onclick = () => {
  limit *= 10;
  showCases();
};
byId("search").oninput = () => choose(() => choices.set("search", byId("search").value));
byId("run")?.addEventListener("change", () => choose(() => choices.set("run", byId("run").value)));
window.onhashchange = () => choose(() => (choices = new URLSearchParams(location.hash.slice(1))));

document.body.classList.add("live");
show();
