source: null # file.py:name of a scheduler, or of a function from an optimiser to one
