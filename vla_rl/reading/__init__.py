"""Reading finished runs: the report, comparisons and tables."""
