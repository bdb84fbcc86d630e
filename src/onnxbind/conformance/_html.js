"use strict";
const PAGE = 200;
const all = (selector, root = document) => Array.from(root.querySelectorAll(selector));
const byId = (id) => document.getElementById(id);
const texts = (elements) => elements.map((element) => element.textContent);

const cases = all(".case").map((element) => ({
  element,
  tags: element.dataset.tags.split(","),
  text: texts(all("code, dd, .body p, pre:not(.repeat)", element)).join("\n").toLowerCase(),
}));
const filter = { tags: new Set(), facet: null };

function hasFacet({ element }) {
  if (!filter.facet) return true;
  return texts(all(`dd[data-facet="${filter.facet.name}"] i`, element)).includes(filter.facet.value);
}

function showCases(limit = PAGE) {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  let matches = 0;
  for (const each of cases) {
    const fits =
      (!filter.tags.size || each.tags.some((tag) => filter.tags.has(tag))) &&
      words.every((word) => each.text.includes(word)) &&
      hasFacet(each);
    each.element.hidden = !fits || ++matches > limit;
  }
  byId("count").textContent = matches === cases.length ? `${matches}` : `${matches} of ${cases.length}`;
  byId("none").hidden = matches > 0;
  byId("more").hidden = matches <= limit;
  byId("more").textContent = `Show all ${matches}`;
  byId("facet").hidden = !filter.facet;
  byId("facet").textContent = filter.facet ? `${filter.facet.name}: ${filter.facet.value}` : "";
}

function showRates(name) {
  for (const tab of all("[data-tab]")) tab.setAttribute("aria-pressed", tab.dataset.tab === name);
  for (const panel of all(".rates")) panel.hidden = panel.dataset.facet !== name;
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
      filter.facet = { name: panel.dataset.facet, value: button.textContent };
      showCases();
      byId("cases").scrollIntoView();
    };
  }
}
for (const tab of all("[data-tab]")) tab.onclick = () => showRates(tab.dataset.tab);
for (const button of all("[data-tag]")) {
  button.onclick = () => {
    const tag = button.dataset.tag;
    if (!filter.tags.delete(tag)) filter.tags.add(tag);
    button.setAttribute("aria-pressed", filter.tags.has(tag));
    showCases();
  };
}
byId("facet").onclick = () => {
  filter.facet = null;
  showCases();
};
byId("more").onclick = () => showCases(Infinity);
byId("search").oninput = () => showCases();

document.body.classList.add("live");
showRates(document.querySelector("[data-tab]")?.dataset.tab);
showCases();
