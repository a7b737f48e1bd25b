"""The README's chart, from the results that ``models`` and ``simulations`` have written."""

import json

import numpy as np
from matplotlib.figure import Figure

from .harness import RESULTS

PANELS = {"Networks": ["models"], "Fine-tuning": ["fine_tuning"], "Simulations": ["small_steps", "arrays"]}


def main():
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    for axes, (title, tables) in zip(figure.subplots(1, len(PANELS)), PANELS.items()):
        rows = [row for name in tables for row in json.loads((RESULTS / f"{name}.json").read_text())["rows"][:-1]]
        peers, places = [column for column in ("over JAX", "over PyTorch") if column in rows[0]], np.arange(len(rows))
        for number, peer in enumerate(peers):
            middles, ratios = places + 0.4 * number - 0.2 * (len(peers) - 1), np.array([row[peer] for row in rows])
            bars = axes.barh(middles, ratios - 1, 0.38 * (3 - len(peers)), left=1, label=peer)
            axes.bar_label(bars, [f"{ratio:.1f}" for ratio in ratios], fontsize=8, padding=2)
        axes.set(
            title=title,
            xscale="log",
            xlabel="speed-up of value and gradient",
            xlim=(0.5, 400 if len(peers) == 1 else 70),
        )
        axes.set_yticks(places, [next(iter(row.values())) for row in rows])
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        axes.legend(fontsize=8, loc="upper right" if len(peers) > 1 else "center right")
    figure.savefig(RESULTS / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
