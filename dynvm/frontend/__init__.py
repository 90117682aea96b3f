"""Models to graph IR."""
