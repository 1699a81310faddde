"""The table of keys, for `--help` and for docs/settings.md (`python -m vla_rl.config.reference`)."""

import textwrap
from collections.abc import Iterator
from typing import Any

from vla_rl.config import plugins
from vla_rl.config.schema import Config, EnvSettings
from vla_rl.config.validation import keys


def rows() -> Iterator[tuple[str, str, str]]:
    """Key, default and meaning. Keys that installed suites add follow the other `env` keys."""
    fields = list(keys(Config))
    suites = dict.fromkeys(plugins.load_class("suite", name).settings_type for name in plugins.names("suite"))
    added = [(f"env.{k}", field) for suite in suites for k, field in keys(suite) if k not in EnvSettings.model_fields]
    after_env = max(i for i, (key, _) in enumerate(fields) if key.startswith("env.")) + 1
    for key, field in fields[:after_env] + added + fields[after_env:]:
        yield key, "" if field.is_required() else _spell(field.default), field.description or ""


def _spell(value: Any) -> str:
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def help_text() -> str:
    lines = ["keys, with the default that holds where the recipe sets none:"]
    for key, default, meaning in rows():
        lines += [f"  {key}={default}", textwrap.fill(meaning, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)]
    return "\n".join(lines)


def markdown_table() -> str:
    body = [f"| `{key}` | {default and f'`{default}`'} | {meaning} |" for key, default, meaning in rows()]
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *body])


if __name__ == "__main__":
    print(markdown_table())
