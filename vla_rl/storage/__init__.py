"""The records, hashes and locks that are stored beside a checkpoint's weights."""
