// Asks the sidecar or the gateway once a second, and heeds the controls. It sends nothing but that one GET.

const PAUSE_MS = 1000;
const PATIENCE_MS = 10_000;
const SECTIONS = [showHealth, showDisk, showTraffic, showPredictors, showFetches, showModels, showEvents];
const LAST_PAGE = 10 ** 9; // The sidecar gives the last that there is.

const main = document.querySelector("main");
const query = queryInAddress();
let isPaused = false;
let shownAt; // when the sidecar last answered
let timer;
let asking;

// The search, the group and the order stand in the address, so that a reload or a link keeps them.
function queryInAddress() {
  const saved = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  return {
    search: (saved.search ?? "").slice(0, 255),
    group: Object.hasOwn(GROUPS, saved.group) ? saved.group : "all",
    sort: COLUMNS.some(([, sort]) => sort && sort === saved.sort) ? saved.sort : "state",
    page: /^\d{1,10}$/.test(saved.page) ? Number(saved.page) : 0,
  };
}

function showLink(tone, words) {
  fill("link", dot(tone, words));
  main.classList.toggle("stale", tone === "problem");
}

function showOutage(cause) {
  const since = shownAt ? ` since ${clock(shownAt)}` : "";
  showLink("problem", `${cause}${since}: ${isPaused ? "paused" : "trying again"}`);
}

function askForToken(refusal) {
  sessionStorage.removeItem("token");
  showLink("warning", "Needs the token");
  fill("refusal", refusal);
  main.hidden = true;
  byId("sign-in").hidden = false;
  byId("token").focus();
}

function show(overview) {
  if (!overview.health) return showLink("problem", "The sidecar is of an earlier release: open its own page");
  [query.page, shownAt] = [overview.table.page, Date.now() / 1000];
  fill("source", overview.source);
  for (const section of SECTIONS) section(overview);
  showLink(...(isPaused ? ["idle", `Paused at ${clock(shownAt)}`] : ["good", "Live"]));
  main.hidden = false;
  byId("sign-in").hidden = true;
}

async function update() {
  clearTimeout(timer);
  asking?.abort(); // Its answer would be for an earlier query.
  const { signal } = (asking = new AbortController());
  const token = sessionStorage.getItem("token");
  try {
    // A relative address, so that it works behind a proxy's prefix.
    const response = await fetch(`v1/overview?${new URLSearchParams(query)}`, {
      headers: token ? { Authorization: `Bearer ${token}` } : {},
      signal: AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]),
    });
    if (response.status === 401) return askForToken(token ? "That is not its token." : "");
    if (response.ok) show(await response.json());
    else showOutage(response.status === 503 ? "No answer from the sidecar" : `Refused with ${response.status}`);
  } catch (error) {
    if (signal.aborted) return;
    console.warn(error);
    showOutage("No answer");
  }
  if (!isPaused && !document.hidden) timer = setTimeout(update, PAUSE_MS);
}

function ask(change) {
  Object.assign(query, { page: 0 }, change);
  history.replaceState(null, "", `#${new URLSearchParams(query)}`);
  byId("table").scrollTop = 0;
  showOrder();
  update();
}

function showOrder() {
  for (const [index, heading] of [...byId("headings").children].entries()) {
    const direction = index < 2 ? "ascending" : "descending";
    heading.ariaSort = COLUMNS[index][1] === query.sort ? direction : null;
  }
}

for (const [index, [title, sort]] of COLUMNS.entries()) {
  const content = sort ? element("button", { type: "button", onclick: () => ask({ sort }) }, title) : title;
  byId("headings").append(element("th", { scope: "col", className: index > 1 ? "number" : "" }, content));
}
showOrder();

for (const [group, label] of Object.entries(GROUPS)) {
  const choice = element("input", { type: "radio", name: "group", checked: group === query.group, onchange: () => ask({ group }) });
  byId("groups").append(element("label", {}, choice, label, element("small", { id: `total-${group}` })));
}
for (const [id, step] of [["first", -LAST_PAGE], ["previous", -1], ["next", 1], ["last", LAST_PAGE]]) {
  byId(id).onclick = () => byId(id).ariaDisabled === "true" || ask({ page: Math.max(query.page + step, 0) });
}
byId("search").value = query.search;
byId("search").oninput = (event) => ask({ search: event.target.value });
byId("pause").onclick = (event) => {
  isPaused = !isPaused;
  event.target.textContent = isPaused ? "Resume" : "Pause";
  update();
};
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const token = byId("token").value.trim();
  byId("token").value = "";
  if (!/^[!-~]{1,4096}$/.test(token)) return askForToken("A token is one word of ASCII characters.");
  sessionStorage.setItem("token", token);
  update();
};
document.onkeydown = (event) => {
  if (event.key === "/" && !event.target.matches("#search, #token")) {
    event.preventDefault();
    byId("search").focus();
  }
};
document.onvisibilitychange = () => document.hidden || isPaused || main.hidden || update();
update();
