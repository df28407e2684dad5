// Each function draws one section from the sidecar's answer.

const USES = { in_use: "In use", pinned: "Pinned", idle: "Idle", fetching: "Being fetched" };
const GROUPS = { all: "All", problem: "Problems", ...USES, absent: "Not here" };
const TONES = { fetch: "in_use", eviction: "idle", refresh: "pinned", failure: "problem", warning: "warning", error: "problem" };

const verdict = ({ tone, text }) => dot(tone, text);

function showHealth({ health, slowest }) {
  const lines = [...health.map(verdict), ...(slowest ? [small(slowest)] : [])];
  fill("health", ...lines.map((line) => element("li", {}, line)));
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
  fill("verdict", verdict(overview.disk));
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
  // Where there are predictors, a hit on disk still waits for a load, so the rate is the memory's.
  const [inMemory, loads] = [sum(history, "memory_hits"), sum(history, "memory_misses")];
  const hasMemory = inMemory + loads > 0;
  const [found, all, where] = hasMemory ? [inMemory, inMemory + loads, "in memory"] : [hits, hits + misses, "on disk"];
  fill("hit-rate", all ? percent(found / all) : "–", small(`${where}, of ${counted(all, "request")}`));
  fill("on-disk", hasMemory && hits + misses ? `${percent(hits / (hits + misses))} needed no download` : "");
  const failed = sum(history, "failed");
  fill("failed", failed ? `${counted(failed, "request")} failed` : "");
  fill("miss-time", misses ? duration(sum(history, "miss_seconds") / misses) : "–", small(`mean of ${counted(misses, "miss", "misses")}`));
  hitChart(history, (span) => (hasMemory ? [span.memory_hits, span.memory_misses] : [span.hits, span.misses]));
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

function showPredictors({ stats, memory }) {
  fill("memory-verdict", verdict(memory));
  const rows = stats.predictors.map(({ host, pid, memory, models }) => [
    `${host}:${pid}`,
    `${counted(models, "model")}, ${size(memory.used)} of ${size(memory.budget)}`,
    memory.used / memory.budget,
  ]);
  meters("predictors", "in_use", rows, "");
}

function showFetches({ fetches, fetches_under_way, stats }) {
  const rows = fetches.map(({ title, bytes, fetched, waiting }) => {
    const progress = bytes >= fetched ? `${size(fetched)} of ${size(bytes)}` : size(fetched);
    return [title, waiting ? "waiting for its turn or room" : progress, fetched / bytes];
  });
  meters("fetches", "fetching", rows, "None is running.");
  const now = fetches_under_way > 2 ? `${number(fetches_under_way)} now, ` : "";
  fill("fetched", `${now}${number(stats.fetches)} done, ${size(stats.bytes_fetched)}`);
}

function showEvents({ events, failures }) {
  const item = ({ time, event, message }) =>
    element("li", {}, element("time", {}, clock(time)), dot(TONES[event] ?? "absent"), element("span", {}, message));
  fill("events", ...events.map(item));
  fill("failures", ...failures.map(item));
  byId("failure-log").hidden = !failures.length;
}

