"""The `demos.*` keys."""

from vla_rl.config.validation import Settings, UserPath


class DemoSettings(Settings):
    path: UserPath | None = None
    """Demonstrations for `vla-rl sft`: a file or a folder. Default: record the suite's scripted expert."""
