"""Access control: the listening address, the API key, and refusing requests from web pages."""

import errno
import hashlib
import hmac
import ipaddress
import json
import os
import re
import socket
from pathlib import Path
from urllib.parse import urlsplit

from vla_rl.errors import InputError
from vla_rl.utils import limits

KEY_VARIABLE = "VLA_RL_API_KEY"


def reserve(host: str, port: int) -> socket.socket:
    """Holds the port, and refuses connections until `listen`: clients retry a refusal, but not a timeout."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        reserved = socket.socket(family)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"--host {host!r} is not an address of this machine ({error}). Give one such as 127.0.0.1."
        ) from None
    try:
        try:
            reserved.bind(address)  # without SO_REUSEADDR, so that a second server is kept out while this one loads
        except OSError:
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)  # it may still be in TIME_WAIT
            reserved.bind(address)
    except OSError as error:
        reserved.close()
        fix = "a --host of this machine" if error.errno == errno.EADDRNOTAVAIL else "another --port, or 0 for any"
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}. Choose {fix}.") from None
    return reserved


def listen(reserved: socket.socket) -> None:
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)  # so that the next server can have it at once
    try:
        reserved.listen(socket.SOMAXCONN)
    except OSError as error:
        raise InputError(f"Cannot listen on {address_of(reserved)}: {error.strerror}. Choose another --port.") from None


def address_of(reserved: socket.socket) -> str:
    host, port = reserved.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(reserved: socket.socket) -> bool:
    return ipaddress.ip_address(reserved.getsockname()[0]).is_loopback


def read_key(file: Path | None) -> str | None:
    """From the file, or else the environment. An empty key is an error, and must not turn authentication off."""
    key = os.environ.get(KEY_VARIABLE)
    if file:
        try:
            content = limits.read_limited(file, limits.KIB)
        except OSError as error:
            # Without the name, which may be the key itself, typed in the wrong place.
            raise InputError(f"Cannot read --api-key-file: {error.strerror}. Name a file that holds the key.") from None
        key = content.decode(json.detect_encoding(content), errors="replace")  # PowerShell writes UTF-16
    if key is not None and not re.fullmatch(r"[!-~]{1,1024}", key.strip()):
        raise InputError(
            f"{file or KEY_VARIABLE} must hold the API key alone: one word of ASCII. `openssl rand -hex 32` makes one."
        )
    return key and key.strip()


def has_key(authorization: str, key: str) -> bool:
    """Compares digests, so that the timing reveals neither the key nor its length."""
    scheme, _, given = authorization.partition(" ")
    digests = [hashlib.sha256(text.encode(errors="replace")).digest() for text in (given.strip(), key)]
    return hmac.compare_digest(*digests) and scheme.lower() in ("api-key", "bearer")


def is_from_web_page(origin: str | None, host: str) -> bool:
    """A browser puts an Origin on every POST and websocket, and lets any page send those to a loopback port.

    Some websocket libraries send the server's own address as the Origin. That is accepted only as an IP address or
    `localhost`, since a page's owner can point the page's domain at this machine (DNS rebinding).
    """
    if origin is None:
        return False
    try:
        parts = urlsplit(origin)
        if parts.hostname != "localhost":
            ipaddress.ip_address(parts.hostname or "")
    except ValueError:
        return True
    return parts.netloc != host
