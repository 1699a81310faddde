"""What lets a run go on: whose folder it is, and which checkpoint is whole."""
