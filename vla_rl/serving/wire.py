"""Arrays in openpi's msgpack and in json-numpy's JSON.

Their own decoders build whatever type a message names. Here a message is first read as plain data, and only the
fields that are used become arrays, of plain numbers.
"""

import base64
import io
import json
import math
import re
import reprlib
from typing import Any

import msgpack
import numpy as np

from vla_rl.errors import InputError
from vla_rl.utils import limits

VALUES = 100_000  # outside NumPy arrays. Once parsed, a value can take 100 times its size in the message
_NUMBER_TYPE = re.compile(r"[<>|=]?(?:[iu][1248]|f[248]|b1)")
_MSGPACK_ARRAY, _MSGPACK_MAP = re.compile(rb"[\x90-\x9f\xdc\xdd]"), re.compile(rb"[\x80-\x8f\xde\xdf]")  # first bytes


def read_msgpack(body: bytes) -> dict[Any, Any]:
    most = limits.PROPRIO_SIZE
    try:
        _count_values(body)
        return _fields(msgpack.unpackb(body, max_array_len=most, max_map_len=most))
    except InputError:
        raise
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise InputError(f"The request is not readable as msgpack ({str(error) or type(error).__name__}).") from None


def read_json(body: bytes | str) -> dict[Any, Any]:
    try:
        text = body.decode("utf-8-sig") if isinstance(body, bytes) else body
        if sum(map(text.count, ",[{")) > VALUES:
            raise _too_many_values()
        return _fields(json.loads(text))
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"The request is not readable as JSON ({error}).") from None


def read_array(value: Any, name: str) -> np.ndarray:
    """From either protocol's form, or from a flat list of numbers."""
    try:
        if isinstance(value, list):
            return np.array([_number(item) for item in value], np.float64)
        if isinstance(value, dict) and b"__ndarray__" in value:
            return _from_bytes(value.get(b"data"), value.get(b"dtype"), value.get(b"shape"))
        if isinstance(value, dict) and "__numpy__" in value:
            return _from_bytes(base64.b64decode(value["__numpy__"]), value.get("dtype"), value.get("shape"))
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{name} is not a readable array: {error}.") from None
    raise InputError(f"{name} must be a NumPy array, packed by openpi-client or json-numpy. Got {reprlib.repr(value)}.")


def packed_array(array: np.ndarray) -> dict[bytes, Any]:
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def json_array(array: np.ndarray) -> dict[str, Any]:
    return {"__numpy__": base64.b64encode(array.tobytes()).decode(), "dtype": array.dtype.str, "shape": array.shape}


def _count_values(body: bytes) -> None:
    """From the containers' headers, before any object is built. msgpack's hooks run only once a container ends."""
    reader, unread, values = msgpack.Unpacker(io.BytesIO(body), max_buffer_size=0), 1, 0
    while unread:
        unread -= 1
        if _MSGPACK_ARRAY.match(body, reader.tell()):
            length = reader.read_array_header()
            unread, values = unread + length, values + length + 1
        elif _MSGPACK_MAP.match(body, reader.tell()):
            length = reader.read_map_header()
            unread, values = unread + 2 * length, values + length + 1
        else:
            reader.skip()
        if values > VALUES:
            raise _too_many_values()


def _fields(message: Any) -> dict[Any, Any]:
    if not isinstance(message, dict):
        raise InputError(f"The request must be a map of fields. Got {reprlib.repr(message)}.")
    return message


def _number(item: Any) -> float:
    """`list(array)` holds NumPy scalars, which each protocol packs in its own way."""
    if isinstance(item, dict) and "__numpy__" in item:
        return read_array(item, "an item").item()
    number = item.get(b"data") if isinstance(item, dict) and b"__npgeneric__" in item else item
    if not isinstance(number, int | float):
        raise ValueError("a list may hold only numbers. Send an image as a NumPy array")
    return number


def _from_bytes(data: Any, dtype: Any, shape: Any) -> np.ndarray:
    if not (isinstance(dtype, str) and _NUMBER_TYPE.fullmatch(dtype)):
        raise ValueError(f"its dtype is {reprlib.repr(dtype)}, and only plain numbers such as '|u1' or '<f4' are read")
    if not (isinstance(shape, list) and len(shape) <= 4 and all(type(n) is int and n >= 0 for n in shape)):
        raise ValueError(f"its shape is {reprlib.repr(shape)}, and must be up to 4 whole numbers")
    if not isinstance(data, bytes) or len(data) != math.prod(shape) * np.dtype(dtype).itemsize:
        raise ValueError(f"its data are not the bytes of {dtype} {reprlib.repr(shape)}")
    return np.frombuffer(data, dtype).reshape(shape)


def _too_many_values() -> InputError:
    return limits.past("The request", VALUES, "values outside arrays", "Send images as NumPy arrays, not as lists.")
