"""The passes from graph IR to bytecode. `pipeline` lists them."""
