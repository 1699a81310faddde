"""What the HTML pages share: their templates' environment, and never replacing a user's own file."""

import os
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from vla_rl.errors import InputError
from vla_rl.reports import protocols
from vla_rl.utils import disk, text
from vla_rl.utils.disk import write_whole

Kind = Literal["report", "replay"]
_GENERATORS = {"report": "vla-rl", "replay": "vla-rl-replay"}  # they distinguish our pages from a user's own files


def write_html(file: Path, kind: Kind, template: str, **values: Any) -> None:
    import jinja2

    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"counted": text.counted, "duration": text.duration, "points": text.points}
    pages.filters |= {"protocol": protocols.protocol_label, "spell": text.spell_briefly}
    pages.filters["percent"] = lambda fraction, digits=1: f"{fraction:.{digits}%}"
    page = pages.get_template(template).render(generator=_GENERATORS[kind], version=version("vla-rl"), **values)
    write_whole(file, page.encode(errors="replace").decode())  # a folder's name need not be Unicode


def check_writable(file: Path, name: str, kind: Kind) -> Path:
    """The file, or `name` in it if it is a folder. It may replace only a page of that kind."""
    other = "Choose another file with --output."
    try:
        file = file / name if file.is_dir() else file
        if file.exists() and not _is_page(file, _GENERATORS[kind]):
            raise InputError(f"{file} exists, and is not a vla-rl {kind}. {other}")
        nearest = next(folder for folder in file.absolute().parents if os.path.lexists(folder))
    except OSError as error:
        raise InputError(f"Cannot write {file}: {disk.reason(error)}. {other}") from None
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"Cannot write {file}: {nearest} is not a writable folder. {other}")
    return file


def _is_page(file: Path, generator: str) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(1024)
    return not start or f'<meta name="generator" content="{generator} '.encode() in start
