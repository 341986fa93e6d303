"""What makes N ranks, each of which runs the whole script, behave as one process."""
