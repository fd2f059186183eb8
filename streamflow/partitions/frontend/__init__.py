"""What runs in the server's process: requests, admission, routing and replay."""
