"""What `streamflow bench` does: it loads a server through OpenAI's routes, and knows nothing else
of it.
"""
