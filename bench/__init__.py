"""Side-by-side measurements. Each figure is a ratio to a peer in the same run."""
