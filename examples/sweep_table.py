"""One Markdown table from several run folders, as `vla-rl table --each`. Exits with 1 if any has no results."""

import sys

from vla_rl.cli import main

sys.exit(main(["table", "--each", "--", *sys.argv[1:]]))
