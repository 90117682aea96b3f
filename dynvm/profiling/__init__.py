"""How long a run takes, which `timing` measures, and where the time goes, which `profiler` does."""
