source: null # file.py:name of an optimiser, or of a function from parameters to one
