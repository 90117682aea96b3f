"""A user's kernel on a GPU: `phases` cuts it into launches, and `mapping` gives each its blocks and threads."""
