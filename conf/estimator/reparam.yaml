name: reparam
