"""The learning rate, from the training step alone: a resumed run has nothing to restore."""


def warmed_up(lr: float, steps_done: int, warmup_steps: int) -> float:
    return lr * steps_done / warmup_steps if steps_done < warmup_steps else lr
