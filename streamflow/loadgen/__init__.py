"""The load generator of `streamflow bench`. It knows a server only by OpenAI's routes."""
