// Asks the sidecar once a second, and heeds the controls. It sends nothing but that one GET.

const PAUSE_MS = 1000;
const PATIENCE_MS = 10_000;
const SECTIONS = [showDisk, showTraffic, showPredictors, showFetches, showModels, showEvents];

const main = document.querySelector("main");
const query = { search: "", group: "all", page: 0 };
let isPaused = false;
let timer;
let asking;

function showLink(tone, words) {
  fill("link", element("span", { className: `dot ${tone}` }, words));
  main.classList.toggle("stale", tone === "problem");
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
  query.page = overview.table.page;
  fill("source", overview.source);
  for (const section of SECTIONS) section(overview);
  showLink(...(isPaused ? ["idle", "Paused"] : ["good", "Live"]));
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
    const answer = await response.json();
    if (response.ok) show(answer);
    else showLink("problem", answer.error.message);
  } catch (error) {
    if (signal.aborted) return;
    console.warn(error);
    showLink("problem", "No answer from the sidecar: trying again");
  }
  if (!isPaused && !document.hidden) timer = setTimeout(update, PAUSE_MS);
}

function ask(change) {
  Object.assign(query, { page: 0 }, change);
  byId("table").scrollTop = 0;
  update();
}

for (const [group, label] of Object.entries(GROUPS)) {
  const choice = element("input", { type: "radio", name: "group", checked: group === "all", onchange: () => ask({ group }) });
  byId("groups").append(element("label", {}, choice, label, element("small", { id: `total-${group}` })));
}
for (const [id, step] of [["previous", -1], ["next", 1]]) {
  byId(id).onclick = () => byId(id).ariaDisabled === "true" || ask({ page: Math.max(query.page + step, 0) });
}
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
