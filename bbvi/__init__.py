"""Variational inference that needs no tuning and says when it is wrong."""
