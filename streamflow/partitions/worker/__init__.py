"""What runs in a worker process: its loop, the executor and the deadline scheduler."""
