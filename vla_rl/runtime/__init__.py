"""Ray: starting it, and workers whose failures can be explained."""
