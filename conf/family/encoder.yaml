name: encoder
source: null # file.py:name of your own network from rows to features
head: null # the form of q: diagonal, full_rank or flow
