"""What each client's request means, and what it expects back. docs/serving.md has the tables."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Callable, Collection, Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, NamedTuple

import msgpack
import numpy as np

from vla_rl.errors import InputError
from vla_rl.platforms import Observation
from vla_rl.serving import wire
from vla_rl.utils import limits

if TYPE_CHECKING:
    from vla_rl.policy import Policy

INSTRUCTION_BYTES = 1000  # every row of a batch is padded to its longest prompt
_SEED_NUMBERS = 8
_LIBERO_KEYS = ("observation/image", "observation/wrist_image")
_ALOHA_KEYS = ("cam_high", "cam_left_wrist", "cam_right_wrist", "cam_low")
# The image transforms that a stock client has already applied, if its frame arrives at the model's size.
_DONE_BY_OPENPI = ("bicubic_256", "lanczos")
_DONE_BY_OPENVLA = ("bicubic_256", "jpeg", "lanczos")

Fields = dict[Any, Any]


class Request(NamedTuple):
    observation: Observation
    reply: Callable[[np.ndarray, float], bytes]  # from the policy's chunk, and the seconds that its batch took
    seed: list[int] | None  # restarts this client's noise


class Protocols:
    def __init__(self, policy: Policy, default_instruction: str | None = None) -> None:
        self._policy, self._platform, self._settings = policy, policy.platform, policy.checkpoint.settings
        self._default_instruction, self._version = default_instruction, version("vla-rl")

    def metadata(self) -> dict[str, Any]:
        """What an openpi client is told when it connects."""
        return {
            "format_version": 1,
            "server": f"vla-rl {self._version}",
            "platform": self._platform.name,
            "cameras": list(self._policy.cameras),
            **self._platform.model_dump(include={"image_size", "action_size", "proprio_size"}),
            "chunk_length": self._policy.checkpoint.executed_actions,
            "use_proprio": bool(self._settings.use_proprio),
            "unnorm_key": self._settings.unnorm_key,
        }

    def read_openpi(self, body: bytes | str) -> Request:
        if isinstance(body, str):
            raise InputError("The request came as a text frame. Send msgpack in a binary frame, as openpi-client does.")
        fields = wire.read_msgpack(body)
        images = fields.get("images")
        if _LIBERO_KEYS[0] in fields:
            frames = self._frames(fields, _LIBERO_KEYS)
            observation = self._observe(fields, frames, "observation/state", "prompt", _DONE_BY_OPENPI)
        elif not isinstance(images, dict):
            raise _lacks(fields, f"'images' (a map from {self._policy.cameras} to frames) or 'observation/image'")
        elif _ALOHA_KEYS[0] in images and _is_channels_first(wire.read_array(images[_ALOHA_KEYS[0]], _ALOHA_KEYS[0])):
            keys = self._policy.cameras if set(self._policy.cameras) <= set(_ALOHA_KEYS) else _ALOHA_KEYS
            frames = [_from_aloha(frame) for frame in self._frames(images, keys)]
            observation = self._observe(fields, frames, "state", "prompt", _DONE_BY_OPENPI)
        else:
            observation = self._observe(fields, self._frames(images, self._policy.cameras), "state", "prompt")

        def reply(chunk: np.ndarray, seconds: float) -> bytes:
            actions = wire.packed_array(self._policy.to_env(chunk))
            return msgpack.packb({"actions": actions, "server_timing": {"infer_ms": 1000 * seconds}})

        return Request(observation, reply, _seed(fields))

    def read_openvla(self, body: bytes) -> Request:
        fields = wire.read_json(body)
        if encoded_twice := "encoded" in fields:
            if len(fields) > 1 or not isinstance(fields["encoded"], str):
                raise InputError("'encoded' must be the only field, and hold the whole request as a JSON string.")
            fields = wire.read_json(fields["encoded"])
        wants_chunk = "full_image" in fields
        if not wants_chunk and "image" not in fields:
            raise _lacks(fields, "'image' (for one action) or 'full_image' (for a chunk)")
        keys = ["full_image" if wants_chunk else "image", *(key for key in fields if "wrist" in key)]
        observation = self._observe(fields, self._frames(fields, keys), "state", "instruction", _DONE_BY_OPENVLA)

        def reply(chunk: np.ndarray, seconds: float) -> bytes:
            """In the dataset's convention: these clients convert the gripper action themselves."""
            chunk = self._platform.of_data.convert(chunk, self._platform)
            text = json.dumps(list(chunk) if wants_chunk else chunk[0], default=wire.json_array)
            return (json.dumps(text) if encoded_twice else text).encode()

        return Request(observation, reply, _seed(fields))

    def _frames(self, fields: Fields, keys: Sequence[str]) -> list[np.ndarray]:
        """`keys` correspond to the policy's cameras, in order. Further keys are ignored."""
        cameras = self._policy.cameras
        if len(keys) < len(cameras):
            raise InputError(f"The policy reads the cameras {cameras}, and the request has only {list(keys)}.")
        frames = [_array(fields, key) for key in keys[: len(cameras)]]
        for key, frame in zip(keys, frames, strict=False):
            if max(frame.shape, default=0) > limits.IMAGE_SIZE:
                raise limits.past(f"{key!r}, at {frame.shape},", limits.IMAGE_SIZE, "pixels per side", "Shrink it.")
        return frames

    def _observe(
        self, fields: Fields, frames: list[np.ndarray], state_key: str, text_key: str, done: Collection[str] = ()
    ) -> Observation:
        self._check_unnorm_key(fields.get("unnorm_key"))
        instruction = fields.get(text_key, self._default_instruction)
        if instruction is None:
            raise InputError(f"The request has no {text_key!r}. Send one, or start the server with --instruction.")
        check_instruction(instruction, repr(text_key))
        given = _array(fields, state_key) if self._settings.use_proprio else None
        frames, state = self._policy.checked_inputs(frames, given)

        whole = self._policy.checkpoint.preprocessor
        remaining, sized = whole.without(*done), (whole.size, whole.size, 3)
        chosen = [remaining if frame.shape == sized else whole for frame in frames]
        if chosen.count(chosen[0]) == len(chosen):
            return Observation(chosen[0].stack(frames), state, instruction)
        images = [preprocess(frame) for preprocess, frame in zip(chosen, frames, strict=True)]
        return Observation(np.stack(images), state, instruction)

    def _check_unnorm_key(self, wanted: Any) -> None:
        served = self._settings.unnorm_key
        if wanted is not None and not (isinstance(wanted, str) and served in (wanted, f"{wanted}_no_noops")):
            raise InputError(
                f"This server scales actions for unnorm_key={served!r}, and the request asks for "
                f"{reprlib.repr(wanted)}. Leave it out, or start the server with that model.unnorm_key."
            )


def check_instruction(text: Any, name: str) -> None:
    if not isinstance(text, str):
        raise InputError(f"{name} must be a string. Got {reprlib.repr(text)}.")
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise InputError(f"{name} is not valid Unicode. Send it as UTF-8.") from None
    if size > INSTRUCTION_BYTES:
        raise limits.past(name, INSTRUCTION_BYTES, "bytes", "Shorten it.")


def _seed(fields: Fields) -> list[int] | None:
    if (seed := fields.get("noise_seed")) is None:
        return None
    parts = seed if isinstance(seed, list) else [seed]
    if not (0 < len(parts) <= _SEED_NUMBERS and all(type(part) is int and 0 <= part < 2**64 for part in parts)):
        raise InputError(
            f"'noise_seed' must be an int from 0 to 2**64 - 1, or a list of at most {_SEED_NUMBERS} of them. "
            f"Got {reprlib.repr(seed)}."
        )
    return parts


def _array(fields: Fields, key: str) -> np.ndarray:
    if key not in fields:
        raise _lacks(fields, repr(key))
    return wire.read_array(fields[key], repr(key))


def _lacks(fields: Fields, wanted: str) -> InputError:
    return InputError(f"The request needs {wanted}. Its fields are {reprlib.repr(list(fields))}.")


def _is_channels_first(frame: np.ndarray) -> bool:
    return frame.ndim == 3 and frame.shape[0] == 3 != frame.shape[2]


def _from_aloha(frame: np.ndarray) -> np.ndarray:
    """openpi's client makes a wide frame square with black bars above and below. Training stretches it instead."""
    if not _is_channels_first(frame):
        raise InputError(f"'cam_high' is [3, height, width], so every camera must be. One is {frame.shape}.")
    frame = frame.transpose(1, 2, 0)
    lit = np.flatnonzero(frame.any(axis=(1, 2)))
    if frame.shape[0] != frame.shape[1] or not len(lit):
        return frame
    above, below = lit[0], len(frame) - 1 - lit[-1]
    bar = min(above, below)  # the image's own edge may be black too
    return frame[bar : len(frame) - bar - (below == above + 1)]
