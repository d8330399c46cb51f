// Open every <details> element that hides the target of the URL's fragment.
function revealTarget() {
  const target = document.getElementById(location.hash.slice(1));
  if (!target) return;
  for (let details = target.closest("details"); details; details = details.parentElement.closest("details"))
    details.open = true;
  target.querySelector(":scope > details")?.setAttribute("open", "");
  target.scrollIntoView();
}
addEventListener("hashchange", revealTarget);
revealTarget();

const viewer = document.getElementById("viewer");
function openViewer(button) {
  const copy = button.firstElementChild.cloneNode(true);
  if (copy.dataset.fullView) copy.setAttribute("viewBox", copy.dataset.fullView);
  viewer.querySelector(".enlarged").replaceChildren(copy);
  viewer.querySelector(".caption").textContent = button.dataset.caption;
  viewer.querySelector(".file").textContent = button.dataset.file;
  viewer.querySelector("label").hidden = !copy.querySelector("path");
  viewer.querySelector("input").checked = true;
  viewer.showModal();
  history.pushState("viewer", "");
}
// The open viewer has a history entry of its own, so Back closes it and stays on the page.
addEventListener("popstate", () => viewer.close());
viewer.addEventListener("close", () => history.state === "viewer" && !viewer.open && history.back());
document.addEventListener("click", ({ target }) => {
  const button = target.closest(".tile, .thumbnail");
  if (button) openViewer(button);
  else if (target === viewer || target.closest("#viewer button")) viewer.close();
  else if (target.closest("a")?.hash === location.hash) revealTarget();
});

// A table that is wider than its container is stacked: each row becomes a block of labeled values.
const tables = [...document.querySelectorAll("table")];
for (const table of tables) {
  const [headerRow, ...rows] = table.rows;
  if (!headerRow || headerRow.querySelector("td")) continue;
  headerRow.classList.add("header");
  const listColumnCells = (row) => [...row.cells].flatMap((cell) => Array(cell.colSpan).fill(cell));
  const headings = listColumnCells(headerRow).map((cell) => cell.textContent.trim());
  for (const row of rows) listColumnCells(row).forEach((cell, column) => (cell.dataset.heading ??= headings[column] ?? ""));
}
function stackWideTables(selectedTables = tables) {
  selectedTables.forEach((table) => table.classList.remove("stacked"));
  const isTooWide = (table) => table.getBoundingClientRect().right > table.parentElement.getBoundingClientRect().right + 1;
  selectedTables.filter(isTooWide).forEach((table) => table.classList.add("stacked"));
}
addEventListener("resize", () => stackWideTables());
addEventListener("load", () => stackWideTables());
addEventListener("toggle", ({ target }) => stackWideTables([...target.querySelectorAll("table")]), { capture: true });

// Lay out only the first `limit` rows, which keeps a table of thousands of rows responsive.
const PAGE_SIZE = 50;
for (const listing of document.querySelectorAll(".listing")) {
  const body = listing.querySelector("tbody");
  const [filterInput, moreButton, countOutput, printNote] = ["input", ".more", "output", ".print"].map((selector) =>
    listing.querySelector(selector),
  );
  const rows = [...body.rows].map((row) => ({ row, text: row.textContent.toLowerCase() }));
  let limit = PAGE_SIZE;
  const renderRows = () => {
    const words = filterInput.value.toLowerCase().split(/\s+/);
    const matchingRows = rows.filter(({ text }) => words.every((word) => text.includes(word)));
    const visibleRows = matchingRows.slice(0, limit).map(({ row }) => row);
    visibleRows.forEach((row) => (row.hidden = false));
    body.replaceChildren(...visibleRows);
    countOutput.textContent = `${visibleRows.length} of ${rows.length}`;
    const filter = filterInput.value.trim();
    printNote.hidden = visibleRows.length === rows.length;
    printNote.textContent =
      `This table shows ${visibleRows.length} of ${rows.length} ${listing.dataset.subject}` +
      (filter ? `, filtered by “${filter}”.` : ".");
    stackWideTables([body.parentElement]);
    moreButton.hidden = visibleRows.length === matchingRows.length;
  };
  filterInput.addEventListener("input", () => ((limit = PAGE_SIZE), renderRows()));
  moreButton.addEventListener("click", () => ((limit += 4 * PAGE_SIZE), renderRows()));
  const headings = [...listing.querySelectorAll("thead th")];
  headings.forEach((heading, column) =>
    heading.querySelector("button")?.addEventListener("click", () => {
      const isNumber = "number" in heading.dataset;
      const previousOrder = heading.getAttribute("aria-sort");
      const isAscending = previousOrder ? previousOrder === "descending" : !isNumber;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", isAscending ? "ascending" : "descending");
      const compareKeys = isNumber ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
      for (const entry of rows)
        entry.key = isNumber ? entry.row.cells[column].dataset.value : entry.row.cells[column].textContent;
      rows.sort((a, b) => (isAscending ? 1 : -1) * compareKeys(a.key, b.key));
      renderRows();
    }),
  );
  renderRows();
}
