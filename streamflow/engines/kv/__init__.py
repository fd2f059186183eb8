"""The paged KV cache: its pages, the contexts that hold them, and prefix reuse."""
