"""Draws the warm calls of a saved run of `benchmarks.peers`: python -m benchmarks.chart RUN.json CHART.png"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

from benchmarks.report import ms

if __name__ == "__main__":
    run = json.loads(Path(sys.argv[1]).read_text())
    works = {work: medians for work, medians in run.items() if work.startswith("Warm call")}
    figure, panels = pyplot.subplots(1, len(works), figsize=(11, 2.7), sharey=True, layout="constrained")
    for panel, (work, medians) in zip(panels, works.items(), strict=True):
        colors = ["#2563eb" if name == "toolcell" else "#b6bcc6" for name in medians]
        bars = panel.barh(list(medians), list(medians.values()), color=colors)
        panel.bar_label(bars, list(map(ms, medians.values())), padding=4)
        panel.set(title=work, xticks=[], xlim=(0, 1.3 * max(medians.values())))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(left=False)
    panels[0].invert_yaxis()
    figure.savefig(sys.argv[2], dpi=110)
