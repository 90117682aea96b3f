"""What each operator means, one module per family: the primitives, and the functions composed from them."""
