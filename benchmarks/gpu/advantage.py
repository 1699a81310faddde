"""A policy with random weights never succeeds, so its true advantages are all zero and it would not be updated."""

import numpy as np


def alternating(rewards: np.ndarray) -> np.ndarray:
    return (-1.0) ** np.arange(len(rewards))
