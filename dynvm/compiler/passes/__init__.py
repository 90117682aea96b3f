"""The passes that targets share. Each is a function from a `Function` to a `Function`."""
