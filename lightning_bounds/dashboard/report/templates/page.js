"use strict";
// Sorting and searching. The page is complete without them.
const collator = new Intl.Collator(undefined, { numeric: true });

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0], column = heading.cellIndex, rows = [...body.rows];
  const isText = !rows.some((row) => "value" in row.cells[column].dataset);
  const before = heading.getAttribute("aria-sort"), ascends = before ? before === "descending" : isText;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascends ? "ascending" : "descending");
  const keyed = rows.map((row) => {
    const cell = row.cells[column];
    return { row, key: isText ? cell.textContent : parseFloat(cell.dataset.value?.replace("inf", "Infinity")) };
  });
  const order = (a, b) => (isText ? collator.compare(a, b) : (a > b) - (a < b));
  // Rows without a value go last in either direction.
  keyed.sort((a, b) => Number.isNaN(a.key) - Number.isNaN(b.key) || (ascends ? 1 : -1) * order(a.key, b.key));
  body.replaceChildren(...keyed.map(({ row }) => row));
  heading.closest(".scroll").scrollTop = 0;
}

for (const heading of document.querySelectorAll(".sortable thead th"))
  heading.addEventListener("click", () => sortBy(heading));

for (const input of document.querySelectorAll(".searchable input")) {
  input.hidden = false;
  input.addEventListener("input", () => {
    const wanted = input.value.trim().toLowerCase();
    for (const row of input.parentNode.querySelectorAll("tbody tr"))
      row.hidden = !row.cells[0].textContent.toLowerCase().includes(wanted);
  });
}
