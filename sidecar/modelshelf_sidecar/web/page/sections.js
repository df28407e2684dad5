// Each function draws one section from the sidecar's answer.

const USES = { in_use: "In use", pinned: "Pinned", idle: "Idle", fetching: "Being fetched" };
const GROUPS = { all: "All", problem: "Problems", ...USES, absent: "Not here" };
const TONES = { fetch: "in_use", eviction: "idle", refresh: "pinned", failure: "problem", warning: "warning", error: "problem" };
// Past this, the 99th percentile waits for a download. The alert ModelshelfCacheTooSmall agrees.
const TOO_MANY_REFETCHES = 0.01;

function verdict({ history, stats }) {
  const refetches = sum(history, "refetches");
  const share = refetches / (sum(history, "hits") + sum(history, "misses"));
  const refused = sum(history, "refused");
  if (refused) return ["problem", `Too small: ${counted(refused, "request")} found no room, on disk or in memory`];
  if (stats.refresh_blocked) return ["problem", `Too small: ${counted(stats.refresh_blocked, "update")} found no room, on disk or in memory`];
  if (!refetches) return ["good", "Large enough: no evicted model had to be fetched again"];
  const fact = `${counted(refetches, "fetch", "fetches")} brought back an evicted model`;
  if (!Number.isFinite(share)) return ["good", fact];
  const said = `${fact}, ${percent(Math.min(share, 1))} of requests`;
  return share > TOO_MANY_REFETCHES ? ["warning", `Too small: ${said}`] : ["good", `Large enough: ${said}`];
}

function showDisk(overview) {
  const { budget, used, reserved } = overview.stats.disk;
  const segments = [...overview.segments, { name: null, use: "fetching", bytes: reserved, count: 0 }];
  const bars = segments.filter((segment) => segment.bytes).map(({ name, use, bytes, count }) => {
    const label = name ?? (count ? `${number(count)} more` : "");
    const title = `${label || "Fetches"}: ${size(bytes)}, ${USES[use].toLowerCase()}`;
    const className = `${use} ${bytes / budget < 0.004 ? "thin" : ""}`;
    return widen(element("div", { className, title }, element("span", {}, label)), bytes / budget);
  });
  const shares = Object.keys(USES).map((use) => [use, USES[use], sum(segments.filter((s) => s.use === use), "bytes")]);
  shares.push(["absent", "Free", Math.max(budget - used - reserved, 0)]);
  const [tone, words] = verdict(overview);
  fill("verdict", element("span", { className: `dot ${tone}` }, words));
  fill("disk-use", size(used + reserved), small(`of ${size(budget)}, for ${counted(overview.stats.models, "model")}`));
  fill("shelf", ...bars);
  fill("legend", ...shares.map(([use, label, bytes]) => element("li", { className: `dot ${use}` }, label, element("b", {}, size(bytes)))));
  byId("shelf").ariaLabel = shares.map(([, label, bytes]) => `${label} ${size(bytes)}`).join(", ");
}

function showTraffic({ history }) {
  const [hits, misses] = [sum(history, "hits"), sum(history, "misses")];
  const seconds = history.at(-1).end - history[0].start;
  const period = seconds > 3500 ? "last hour" : `last ${duration(Math.max(Math.round(seconds), 1))}`;
  for (const label of document.querySelectorAll(".period")) label.textContent = period;
  fill("hit-rate", hits + misses ? percent(hits / (hits + misses)) : "–", small(`of ${counted(hits + misses, "request")}`));
  const failed = sum(history, "failed");
  fill("failed", failed ? `${counted(failed, "request")} failed` : "");
  fill("miss-time", misses ? duration(sum(history, "miss_seconds") / misses) : "–", small(`mean of ${counted(misses, "miss", "misses")}`));
  hitChart(history);
  missChart(history);
  byId("hit-chart").ariaLabel = `Hit rate over the ${period}`;
  byId("miss-chart").ariaLabel = `Mean miss time over the ${period}`;
}

function meters(id, tone, rows, whenEmpty) {
  const items = rows.map(([name, detail, share]) =>
    element(
      "li",
      { className: tone },
      element("div", {}, element("span", { title: name }, name), small(detail)),
      element("div", { className: "track" }, widen(element("div", {}), share || 0)),
    ),
  );
  fill(id, ...(items.length ? items : [element("li", { className: "empty" }, whenEmpty)]));
}

function showPredictors({ stats }) {
  const rows = stats.predictors.map(({ host, pid, memory, models }) => [
    `${host}:${pid}`,
    `${counted(models, "model")}, ${size(memory.used)} of ${size(memory.budget)}`,
    memory.used / memory.budget,
  ]);
  meters("predictors", "in_use", rows, "No predictor is connected.");
}

function showFetches({ fetches, fetches_under_way, stats }) {
  const rows = fetches.map(({ name, version, bytes, fetched, waiting }) => {
    const progress = bytes >= fetched ? `${size(fetched)} of ${size(bytes)}` : size(fetched);
    return [`${name}, version ${version}`, waiting ? "waiting for its turn or room" : progress, fetched / bytes];
  });
  meters("fetches", "fetching", rows, "None is running.");
  const now = fetches_under_way > 2 ? `${number(fetches_under_way)} now, ` : "";
  fill("fetched", `${now}${number(stats.fetches)} done, ${size(stats.bytes_fetched)}`);
}

function modelRows(model, now) {
  const cell = (text, className = "") => element("td", { className }, text ?? "–");
  const hasFailed = model.error && model.use === "absent";
  const where = [model.local && "local", model.predictors && "loaded"].filter(Boolean).join(", ");
  const state = element("span", { className: `dot ${hasFailed ? "problem" : model.use}` }, hasFailed ? "Failed" : GROUPS[model.use]);
  const row = element(
    "tr",
    {},
    cell(model.name),
    element("td", {}, state, " ", small(where)),
    cell(model.version, "number"),
    cell(model.bytes === null ? null : size(model.bytes), "number"),
    cell(model.format),
    cell(model.checked && `${duration(Math.max(Math.round(now - model.checked), 1))} ago`, "number"),
  );
  if (!model.error) return [row];
  return [row, element("tr", {}, element("td", { className: "problem", colSpan: 6 }, model.error.message))];
}

function showModels({ table, now }) {
  const nothing = table.totals.all ? "No model matches." : "No model has been asked for yet.";
  const empty = element("tr", {}, element("td", { className: "empty", colSpan: 6 }, nothing));
  const before = table.page * table.rows_a_page;
  const last = before + table.rows.length;
  fill("rows", ...(table.matches ? table.rows.flatMap((model) => modelRows(model, now)) : [empty]));
  fill("range", table.matches ? `${number(before + 1)} to ${number(last)} of ${number(table.matches)}` : "");
  for (const group in GROUPS) fill(`total-${group}`, number(table.totals[group]));
  // Not `disabled`, which would take the focus away.
  byId("previous").ariaDisabled = !before;
  byId("next").ariaDisabled = last >= table.matches;
}

function showEvents({ events }) {
  const items = events.map(({ time, event, message }) =>
    element(
      "li",
      {},
      element("time", {}, clock(time)),
      element("span", { className: `dot ${TONES[event] ?? "absent"}` }),
      element("span", {}, message),
    ),
  );
  fill("events", ...items);
}

