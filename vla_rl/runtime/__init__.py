"""The processes of a job: Ray, the ranks, and the checks before they start."""
