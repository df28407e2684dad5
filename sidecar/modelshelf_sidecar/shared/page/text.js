// Elements, and numbers as people read them.

const byId = (id) => document.getElementById(id);

// Children that are strings become text nodes, so no name or message is ever read as HTML.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// What has not changed is left alone, so that text in it can be selected.
function fill(id, ...children) {
  const parent = byId(id);
  const nodes = [...element("div", {}, ...children).childNodes];
  const old = [...parent.childNodes];
  nodes.forEach((node, index) => {
    if (!old[index]) parent.append(node);
    else if (!old[index].isEqualNode(node)) old[index].replaceWith(node);
  });
  old.slice(nodes.length).forEach((node) => node.remove());
}

const small = (text) => element("small", {}, text);
const sum = (items, key) => items.reduce((total, item) => total + item[key], 0);
const number = (value) => value.toLocaleString("en");
const counted = (value, one, many = `${one}s`) => `${number(value)} ${value === 1 ? one : many}`;
const dot = (tone, ...children) => element("span", { className: `dot ${tone}` }, ...children);

// Times are of the clock and not "ago", so that they stay true on a page that stands still.
function clock(moment) {
  const date = new Date(moment * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString("en-GB") : date.toLocaleString("en-GB");
}

function size(bytes) {
  const power = [0, 1, 2, 3, 4].find((each) => (bytes / 1024 ** each).toFixed(1) < 1024) ?? 5;
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${"KMGTP"[power - 1]}iB` : `${bytes} B`;
}

function duration(seconds) {
  if (seconds < 0.01) return `${Number((seconds * 1000).toFixed(1))} ms`;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 10) return `${Number(seconds.toFixed(1))} s`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

// Rounded down, so that 100% means all.
const percent = (share) => `${Math.floor(share * 1000) / 10}%`;

function widen(bar, share) {
  bar.style.width = `${Math.min(share, 1) * 100}%`;
  return bar;
}

