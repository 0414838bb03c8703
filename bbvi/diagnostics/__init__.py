"""How far a fitted q can be trusted, and better draws where it cannot."""
