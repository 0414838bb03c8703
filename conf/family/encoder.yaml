name: encoder
source: null # file.py:name of your own network from rows to features
