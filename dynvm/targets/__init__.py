"""One package for each target. Nothing here changes what an operator means, only how fast it runs."""
