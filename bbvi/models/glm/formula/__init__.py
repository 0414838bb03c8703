"""Formulas in lme4's syntax. A formula is data: it is parsed and walked, and never run as code."""
