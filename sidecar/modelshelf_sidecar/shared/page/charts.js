// The two charts over time. Each is drawn in a box of 100 by 100, which CSS stretches.

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function chart(id, spans, scale, marks) {
  const [start, end] = [spans[0].start, spans.at(-1).end];
  const x = (moment) => ((moment - start) / (end - start || 1)) * 100;
  const texts = (className, all) => element("div", { className }, ...all.map((text) => element("span", {}, text)));
  const grid = shape("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" });
  fill(
    id,
    texts("scale", scale),
    shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, grid, ...marks(x)),
    texts("times", [clock(start), clock(end)]),
  );
}

// A time without requests has no rate, so it leaves a gap.
function hitChart(spans, counts) {
  chart("hit-chart", spans, ["100%", "50%", "0%"], (x) => {
    const runs = [[]];
    for (const span of spans) {
      const [hits, misses] = counts(span);
      if (hits + misses) runs.at(-1).push({ ...span, y: (100 * misses) / (hits + misses) });
      else runs.push([]);
    }
    return runs.filter((run) => run.length).flatMap((run) => {
      const [first, last] = [run[0], run.at(-1)];
      const points = run.map((span) => `L${x((span.start + span.end) / 2)} ${span.y}`);
      const d = `M${x(first.start)} ${first.y}${points.join("")}H${x(last.end)}`;
      return [shape("path", { class: "area", d: `${d}V100H${x(first.start)}Z` }), shape("path", { class: "curve", d })];
    });
  });
}

function missChart(spans) {
  const mean = (span) => span.miss_seconds / span.misses;
  const missed = spans.filter((span) => span.misses);
  const highest = Math.max(0.01, ...missed.map(mean));
  const decade = 10 ** Math.floor(Math.log10(highest));
  const top = decade * [1, 2, 4, 6, 10].find((step) => step * decade >= highest * 0.999);
  chart("miss-chart", spans, [duration(top), duration(top / 2), "0"], (x) =>
    missed.map((span) => {
      const [width, height] = [x(span.end) - x(span.start), (100 * mean(span)) / top];
      const told = `${clock(span.end)}: ${counted(span.misses, "miss", "misses")}, ${duration(mean(span))} on average`;
      return shape("rect", { x: x(span.start), y: 100 - height, width: width * 0.8, height }, shape("title", {}, told));
    }),
  );
}

