"""Runs a Walk's stages as actors joined by edges. It knows no process or socket."""
