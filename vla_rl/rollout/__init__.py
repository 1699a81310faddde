"""Playing episodes: env actors, and the loop that streams their observations through a policy."""
