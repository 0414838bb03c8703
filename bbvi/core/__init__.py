"""The model interface: what a model may say, and the log density that follows from it."""
