"""The built-in models, written with the interface that users get."""
