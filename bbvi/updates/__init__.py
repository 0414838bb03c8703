"""The steps that improve q, and the rules that stop them."""
