"""Draws the last results, each beside its target, for docs/performance.svg."""

import json
from xml.sax.saxutils import escape

from harness import RESULTS

ROW, LEFT, TARGET, WIDTH = 34, 300, 300, 820  # in pixels; TARGET is a bar that just meets its own
STYLE = """
  text { font: 13px system-ui, sans-serif; fill: #1f2328 }
  .quiet { font-size: 11px; fill: #59636e }
  .met { fill: #2f81f7 } .missed { fill: #cf222e }
  line { stroke: #59636e; stroke-dasharray: 4 3 }
"""


def row(top, result):
    ratio, bound = result["ratio"], "at_most" if "at_most" in result else "at_least"
    # For a rate, the bar is its inverse, so that shorter is always better.
    share = ratio / result[bound] if bound == "at_most" else result[bound] / ratio
    length = min(share, 1.2) * TARGET
    return f"""
  <text x="{LEFT - 10}" y="{top + 12}" text-anchor="end">{escape(result["what"])}</text>
  <text x="{LEFT - 10}" y="{top + 25}" text-anchor="end"
        class="quiet">beside {result["beside"]}</text>
  <rect x="{LEFT}" y="{top + 5}" width="{length:.0f}" height="18" rx="2"
        class="{"met" if result["met"] else "missed"}"/>
  <text x="{LEFT + 1.2 * TARGET + 10:.0f}" y="{top + 19}">{ratio:.2f}<tspan dx="6"
        class="quiet">{bound.replace("_", " ")} {result[bound]}</tspan></text>"""


def chart(results):
    height, line = ROW * (len(results) + 1) + 10, LEFT + TARGET
    rows = "".join(row(ROW * number, result) for number, result in enumerate(results, 1))
    return f"""<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" role="img">
  <title>Each ratio beside its target</title>
  <style>{STYLE}</style>
  <rect width="{WIDTH}" height="{height}" rx="6" fill="#fff"/>
  <text x="{LEFT}" y="22" class="quiet">shorter is better</text>
  <text x="{line}" y="22" text-anchor="middle" class="quiet">target</text>{rows}
  <line x1="{line}" x2="{line}" y1="28" y2="{height - 8}"/>
</svg>
"""


if __name__ == "__main__":
    found = [one for file in sorted(RESULTS.glob("*.json")) for one in json.loads(file.read_text())]
    if found:
        (RESULTS / "performance.svg").write_text(chart(found))
        print(f"\nThe chart is {RESULTS / 'performance.svg'}")
