"""Draws the chart in the README from benchmark figures: `python -m bench.chart figures.json docs/speed.svg`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def main(figures: str, picture: str) -> None:
    report = json.loads(Path(figures).read_text())
    ratios = {}
    for name, libraries in report["results"].items():
        peers = [row["seconds"] for peer, row in libraries.items() if isinstance(row, dict) and "jaxem" not in peer]
        if peers:
            ratios[name] = min(peers) / libraries["jaxem"]["seconds"]
    names = sorted(ratios, key=ratios.__getitem__)

    plt.rcParams["svg.fonttype"] = "none"
    figure, ax = plt.subplots(figsize=(7, 1 + 0.22 * len(names)), layout="constrained")
    ax.bar_label(ax.barh(names, [ratios[name] for name in names], color="#2a6f97"), fmt="%.1f×", padding=3)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.spines[["top", "right"]].set_visible(False)
    ax.margins(x=0.08, y=0.02)
    ax.set_xlabel("time of the fastest peer in the run ÷ time of jaxem")
    ax.set_title(f"One EM iteration ({report['machine']})")
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
