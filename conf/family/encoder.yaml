name: encoder
source: null # file.py:name of your own network from rows to features
columns: null # those that the encoder sees, in a model of your own
head: null # the form of q: diagonal, full_rank or flow
