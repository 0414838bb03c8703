"""A user's callable or bare density, with the data handling that a built-in model has."""
