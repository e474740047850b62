#!/usr/bin/env python3
"""Plot the distributions in the mask benchmarks' JSON files. Needs `pip install matplotlib`."""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot

ENGINE_LABELS = {"sgr": "sgr-serve", "llguidance": "llguidance", "xgrammar": "XGrammar"}
SERIES_TITLES = {"mask": "One mask and one token", "first_mask": "From schema text to the first mask"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    reports = {
        engine: statistics
        for path in args.reports
        for engine, statistics in json.loads(path.read_text()).items()
    }

    figure, axes = pyplot.subplots(1, len(SERIES_TITLES), figsize=(9, 3.4), sharey=True, layout="constrained")
    for axis, (series, title) in zip(axes, SERIES_TITLES.items(), strict=True):
        for engine in filter(reports.__contains__, ENGINE_LABELS):
            times = reports[engine][f"{series}_quantiles"][:-1]
            axis.loglog(
                times,
                [100 * (1 - step / len(times)) for step in range(len(times))],
                label=ENGINE_LABELS[engine],
            )
        axis.set(title=title, xlabel="microseconds")
        axis.grid(alpha=0.3)
        axis.yaxis.set_major_formatter("{x:g}%")
    axes[0].set(ylabel="fraction that take longer")
    axes[0].legend()
    figure.savefig(args.output, dpi=110)


if __name__ == "__main__":
    main()
