"""From graph IR to an executable, for any target. `pipeline` lists the steps, and `target` says what a target adds."""
