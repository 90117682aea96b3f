"""What every package needs of the operating system: the cache, safe writing, processes, forks and float modes."""
