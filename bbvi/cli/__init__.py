"""The command lines. They import torch only once the arguments have been understood."""
