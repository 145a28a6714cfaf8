"""Streaming metrics' totals. They live on the host in float64, so they stay exact at any count."""

from slotgraph.executor.accumulators import ranking, sums
from slotgraph.executor.accumulators.base import Accumulator
from slotgraph.executor.accumulators.histograms import Auc, BucketError

ACCUMULATORS: dict[str, type[Accumulator]] = {
    each.name: each
    for each in (
        sums.Mean,
        sums.RootMean,
        sums.Count,
        sums.Copc,
        sums.NormalizedEntropy,
        Auc,
        BucketError,
        ranking.MeanAveragePrecision,
        ranking.MeanReciprocalRank,
        ranking.Ndcg,
        ranking.PairRatio,
        ranking.UserAuc,
        ranking.UnweightedUserAuc,
    )
}

__all__ = ["ACCUMULATORS", "Accumulator", "Auc"]
