"""SimpleVLA-RL's command lines, as native settings. Only the command line knows of this package."""

from vla_rl.simplevla.keys import is_theirs
from vla_rl.simplevla.translation import translate

__all__ = ["is_theirs", "translate"]
