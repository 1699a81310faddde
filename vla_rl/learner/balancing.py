"""Moves chunks between the ranks, so that each has an equal part of a minibatch."""

import pickle
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist

from vla_rl.utils.copies import to_device

Row = TypeVar("Row")


def plan_moves(counts: Sequence[int]) -> np.ndarray:
    """[sender, receiver]: the fewest moves after which the counts differ by at most 1."""
    have = np.array(counts)
    share, extra = divmod(have.sum(), len(have))
    wanted = np.full(len(have), share)
    wanted[np.argsort(-have, kind="stable")[:extra]] += 1
    # Lay the surplus rows end to end, and the free places too. A move is where a sender's and a receiver's overlap.
    surplus, free = np.maximum(have - wanted, 0), np.maximum(wanted - have, 0)
    ends = np.minimum.outer(surplus.cumsum(), free.cumsum())
    starts = np.maximum.outer(surplus.cumsum() - surplus, free.cumsum() - free)
    return np.maximum(ends - starts, 0)


def balance(rows: Sequence[Row], device: torch.device, portable: Callable[[Row], Row]) -> list[Row]:
    """A collective, which returns this rank's new rows. `portable` gives a row in a form that another rank can use."""
    rank, world = dist.get_rank(), dist.get_world_size()
    moves = plan_moves(_exchange(np.full(world, len(rows)), device).tolist()) if world > 1 else np.zeros(1)
    if not moves.any():
        return list(rows)
    ends = len(rows) - moves[rank].sum() + moves[rank].cumsum()
    messages = [
        pickle.dumps([portable(row) for row in rows[end - count : end]]) if count else b""
        for end, count in zip(ends, moves[rank], strict=True)
    ]
    sent = [len(message) for message in messages]
    received = _exchange(np.array(sent), device)
    content = _exchange(np.frombuffer(bytearray().join(messages), np.uint8), device, sent, received.tolist())
    # Safe to unpickle: it comes from this job's own ranks.
    arrived = [pickle.loads(message.data) for message in np.split(content, received.cumsum()) if len(message)]
    return [*rows[: len(rows) - moves[rank].sum()], *(row for message in arrived for row in message)]


def _exchange(
    values: np.ndarray, device: torch.device, sent: list[int] | None = None, received: list[int] | None = None
) -> np.ndarray:
    """Sends a slice of `values` to each rank. By default that is one number."""
    outgoing = to_device(values, device)
    incoming = outgoing.new_empty(len(values) if received is None else sum(received))
    dist.all_to_all_single(incoming, outgoing, received, sent)
    return incoming.cpu().numpy()
