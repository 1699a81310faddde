"""The five LIBERO suites, on hf-libero."""
