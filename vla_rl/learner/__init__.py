"""The learner process, or rank: it holds the policy on one device, rolls it out, and updates it."""
