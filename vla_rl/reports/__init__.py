"""`report`, `compare` and `table`. They only read a run's files."""
