"""`python -m vla_rl`."""

from vla_rl.cli import main

raise SystemExit(main())
