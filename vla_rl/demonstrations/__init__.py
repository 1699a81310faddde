"""Reading and writing demonstration data sets. Nothing here imports torch."""
