from vla_rl.normalization import Normalizer as Bounds
from vla_rl.normalization import choose_statistics, statistics_of

__all__ = ["Bounds", "choose_statistics", "statistics_of"]
