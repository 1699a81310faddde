"""Dynamic batching: the observations that arrive while the model is busy share its next forward pass."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np

from vla_rl.errors import RunError
from vla_rl.platforms import Observation

Query = tuple[Observation, np.random.Generator]  # the generator gives the noise, for a policy that needs any
Answer = tuple[np.ndarray, float]  # the chunk, and the seconds that its forward pass took


class Batcher:
    """It never waits for a batch to fill, so it adds no latency for a single robot."""

    def __init__(self, act: Callable[[Sequence[Query]], Sequence[np.ndarray]], max_batch: int) -> None:
        self._act, self._max_batch = act, max_batch
        self._waiting: dict[asyncio.Future[Answer | RunError], Query] = {}
        self._arrived = asyncio.Event()
        self._began: float | None = None
        self.batches = 0
        self.last_pass_failed = False

    def busy_seconds(self) -> float:
        """How long the current forward pass has taken so far."""
        return 0 if self._began is None else time.perf_counter() - self._began

    async def infer(self, observation: Observation, rng: np.random.Generator) -> Answer:
        future = asyncio.get_running_loop().create_future()
        self._waiting[future] = observation, rng
        self._arrived.set()
        try:
            result = await future
        finally:
            self._waiting.pop(future, None)  # drops the request of a client that has disconnected
        if isinstance(result, RunError):
            raise result
        return result

    async def run(self) -> None:
        """Runs until it is cancelled."""
        with ThreadPoolExecutor(1, "model") as thread:
            while True:
                if not self._waiting:
                    self._arrived.clear()
                    await self._arrived.wait()
                    continue
                futures = list(islice(self._waiting, self._max_batch))
                batch = [self._waiting.pop(future) for future in futures]
                results = await asyncio.wrap_future(thread.submit(self._answers, batch))
                self._began = None
                self.batches += 1
                self.last_pass_failed = all(isinstance(result, RunError) for result in results)
                for future, result in zip(futures, results, strict=True):
                    if not future.done():
                        future.set_result(result)

    def _answers(self, batch: list[Query]) -> list[Answer | RunError]:
        """A batch that fails is retried in halves. That isolates a bad observation, and needs less GPU memory."""
        began = self._began = time.perf_counter()
        try:
            chunks = self._act(batch)
            if len(chunks) != len(batch) or not np.isfinite(chunks).all():
                raise RunError("Its actions are missing, NaN or infinite.")
            return [(chunk, time.perf_counter() - began) for chunk in chunks]
        except Exception as error:
            if len(batch) == 1:
                return [RunError(f"The policy failed on this request. {type(error).__name__}: {error}")]
        half = len(batch) // 2  # outside `except`, whose traceback holds the failed pass's tensors
        return self._answers(batch[:half]) + self._answers(batch[half:])
