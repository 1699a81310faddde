"""The driver process: it runs the loop of each job, and sees only episode specs and scalars."""
