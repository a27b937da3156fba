"""Draw what `bench.cpu_speed --json` recorded, as gpullm's speed over llama.cpp's. It needs matplotlib.

python -m bench.plot RATES.jsonl docs/performance.svg
"""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib import pyplot


def main() -> None:
    """Read the rates and write the picture."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rates", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    ratios: dict[str, dict[str, float]] = {}
    for row in map(json.loads, arguments.rates.read_text("utf-8").splitlines()):
        ratio = statistics.median(row["gpullm"]) / statistics.median(row["llama.cpp"])
        ratios.setdefault(row["work"], {})[row["model"]] = ratio

    # Text stays text, and nothing in the file changes from run to run but the figures.
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif", "font.size": 9})
    size = 1.2 + 2.1 * len(ratios), 0.8 + 0.3 * max(map(len, ratios.values()))
    figure, panels = pyplot.subplots(
        ncols=len(ratios), sharex=True, sharey=True, squeeze=False, figsize=size, layout="constrained"
    )
    for panel, (work, by_model) in zip(panels[0], ratios.items(), strict=True):
        panel.bar_label(panel.barh(list(by_model), list(by_model.values()), color="#3b7dd8"), fmt="%.2f", padding=2)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(work)
        panel.margins(x=0.2)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0][0].invert_yaxis()
    figure.supxlabel("gpullm's speed over llama.cpp's")
    figure.savefig(arguments.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
