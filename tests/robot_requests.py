"""What the tests of `vla-rl serve` send."""

import time

import numpy as np
import pytest

PROMPTS = ("pick up the red block", "pick up the blue block", "stack", "put the green block on the yellow block")


def scene(seed):
    rng = np.random.default_rng(seed)
    return rng.integers(256, size=(32, 32, 3), dtype=np.uint8), PROMPTS[seed % 4], rng.uniform(0, 0.05, 4)


def openpi(frame, prompt, state):
    return {"images": {"wrist": frame}, "prompt": prompt, "state": state}


def oft(frame, prompt, state):
    return {"full_image": frame, "instruction": prompt, "state": state}


def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("It never happened.")
