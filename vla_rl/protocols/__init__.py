"""Which published protocol a score follows, and which simulator gave it."""
