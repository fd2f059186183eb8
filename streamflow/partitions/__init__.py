"""Runs a topology. `supervisor.py` ties the parts together, and `protocol.py` has their messages.

`frontend` runs in the server's process and `worker` in each worker's. Both run their share of a
Walk with `dataflow`. `cluster` starts and restarts the workers.
"""
