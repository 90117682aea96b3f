"""How to make operators fast on a target. Nothing here changes what they mean."""
