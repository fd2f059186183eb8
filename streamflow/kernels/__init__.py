"""Device-specific implementations of the operations that dominate a step."""
