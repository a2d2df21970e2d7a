"""Measure what a shortlist loses on recorded spaces: `python results/shortlist.py FOLDER OUT.csv`.

The files whose names agree up to the last `_` are one kernel's keys. Each key's search is replayed, and the shortlist
is chosen from its trials as `tuner shortlist` chooses it. A figure is the median over the seeds.
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from tuner.cli.spaces import read_space
from tuner.search.cover import best_cover, loss_of, worth_timing
from tuner.search.replay import replay

COUNTS, SEEDS, TRIALS = (1, 2, 4), 10, 128


def losses(recordings, seed):
    """Yield each count with its mean and worst loss against the keys' winners, and against their best configs."""
    times, searches = [], []
    for recording in recordings:
        times.append({str(pool.config(row)): own[row] for pool, own in recording.items() for row in range(len(pool))})
        tried = replay(recording, "gp", seed, trials=TRIALS, stops_early=True)
        searches.append({str(pick.pool.config(pick.row)) for pick in tried})
    names, weights = sorted(set.union(*searches)), np.ones(len(recordings))
    actual = np.nan_to_num([[own.get(name, np.nan) for name in names] for own in times], nan=np.inf)
    known = np.where([[name in search for name in names] for search in searches], actual, np.nan)
    winners, best = np.nanmin(known, axis=1)[:, None], np.array([[np.nanmin(list(own.values()))] for own in times])
    wanted = worth_timing(known / winners, weights)
    known[:, wanted] = actual[:, wanted]
    known[:, np.isnan(known).any(axis=0)] = np.inf
    for count in COUNTS:
        chosen = best_cover(known / winners, weights, count)
        against = [loss_of(known / least, weights, chosen)[1] for least in (winners, best)]
        yield count, *(figure for own in against for figure in (own.mean(), own.max()))


def main(folder, out):
    kernels = defaultdict(list)
    for path in sorted(Path(folder).glob("*.csv")):
        kernels[path.stem.rpartition("_")[0]].append(read_space(path))
    rows = [("kernel", "keys", "configs", "mean_loss", "worst_loss", "mean_loss_to_best", "worst_loss_to_best")]
    for kernel, recordings in kernels.items():
        medians = np.median([list(losses(recordings, seed)) for seed in range(SEEDS)], axis=0)
        rows += [(kernel, len(recordings), int(count), *(f"{loss:.4f}" for loss in own)) for count, *own in medians]
    with Path(out).open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
