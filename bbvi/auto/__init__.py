"""The automatic choices: starts, sizes and the plan of stages."""
