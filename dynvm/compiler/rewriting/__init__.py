"""The toolkit for passes: looking back from a node, and building the nodes that replace it."""
