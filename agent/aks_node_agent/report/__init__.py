"""Listeners that turn a run's events into the status file, the journal and result files."""
