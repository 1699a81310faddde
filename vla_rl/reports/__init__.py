"""Reading runs and their scores. The subpackages turn them into pages, tables, plots and comparisons."""
