// The table of models. On a narrow screen CSS stacks each row's cells, under their headings.

const COLUMNS = [
  ["Name", "name"], ["State", "state"], ["Serves"], ["Size", "size"],
  ["Requests", "requests"], ["Errors", "errors"], ["Time", "time"],
];

function modelRows(model) {
  const hasFailed = model.error && !model.serves;
  const state = dot(hasFailed ? "problem" : model.use, hasFailed ? "Failed" : GROUPS[model.use]);
  const or = (value, show) => (value === null ? "–" : show(value));
  const figures = [or(model.serves, String), or(model.bytes, size), or(model.requests, number), or(model.errors, number), or(model.seconds, duration)];
  const cells = [model.name, state, ...figures].map((content, index) => {
    const cell = element("td", { className: index > 1 ? "number" : "" }, content);
    cell.dataset.heading = COLUMNS[index][0];
    return cell;
  });
  const facts = [...model.holders, model.format, model.local && "local", model.checked && `checked at ${clock(model.checked)}`];
  const notes = [["facts", facts.filter(Boolean).join(" · ")], ["why", model.why_not_newest], ["problem", model.error?.message]];
  const below = notes.filter(([, text]) => text).map(([kind, text]) =>
    element("tr", {}, element("td", { className: `note ${kind}`, colSpan: COLUMNS.length }, text)),
  );
  return [element("tr", {}, ...cells), ...below];
}

function showModels({ table, now }) {
  const empty = element("tr", {}, element("td", { className: "empty", colSpan: COLUMNS.length }, table.if_empty));
  const before = table.page * table.rows_a_page;
  const last = before + table.rows.length;
  fill("rows", ...(table.matches ? table.rows.flatMap(modelRows) : [empty]));
  fill("range", table.matches ? `${number(before + 1)} to ${number(last)} of ${number(table.matches)}` : "");
  fill("counted", now - table.counted_at > 2 ? `The order and the totals are of ${clock(table.counted_at)}.` : "");
  for (const group in GROUPS) fill(`total-${group}`, number(table.totals[group]));
  // Not `disabled`, which would take the focus away.
  for (const id of ["first", "previous"]) byId(id).ariaDisabled = !before;
  for (const id of ["next", "last"]) byId(id).ariaDisabled = last >= table.matches;
}

