"""Using a model from Python: over a server's WebSocket, or embedded."""
