"""Starts, watches and restarts workers, on this machine or on Ray."""
