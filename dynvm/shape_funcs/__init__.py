"""Shape functions: evaluating them on symbols, compiling those that scan data, and the ones that operators share."""
