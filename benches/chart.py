"""Draws the chart in the manual: `offramp bench --json | python benches/chart.py OUT.svg`."""

import json
import sys

import matplotlib.pyplot as pyplot

SHOWN = ["bf16", "fp32", "ram", "nvme", "small", "transformer"]
COLOURS = {"Offramp": "#1b6ca8", "PyTorch": "#d9822b", "DeepSpeed": "#b5483a"}
LIMIT_COLOUR = "#a0a0a0"


def main() -> None:
    report = json.load(sys.stdin)
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "offramp", "font.size": 9})
    figure, panels = pyplot.subplots(3, 2, figsize=(10, 6.5), layout="constrained")
    for name, panel in zip(SHOWN, panels.flat, strict=True):
        section = report["sections"][name]
        rows = [row for row in section["rows"] if "seconds" in row and "tenth" not in row["name"]]
        names, medians = [row["name"] for row in rows], [row["seconds"][1] for row in rows]
        spread = [[abs(row["seconds"][end] - row["seconds"][1]) for row in rows] for end in (0, 2)]
        colours = [COLOURS.get(name.split()[0], LIMIT_COLOUR) for name in names]
        panel.bar_label(panel.barh(names, medians, xerr=spread, color=colours), fmt=" %.3g")
        panel.set_title(section["title"], loc="left")
        panel.invert_yaxis()
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"Seconds; shorter is better. Grey is a limit. {report['machine']}.", size=9)
    figure.savefig(sys.argv[1], metadata={"Date": None})


if __name__ == "__main__":
    main()
