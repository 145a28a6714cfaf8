"""Every accumulator, by the name that a metric op stores."""

from slotgraph.executor.metrics import ranking, sums
from slotgraph.executor.metrics.base import Accumulator
from slotgraph.executor.metrics.histograms import Auc, BucketError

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
