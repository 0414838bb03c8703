# null leaves the choice to bbvi. docs/configuration.md describes every key.
defaults:
  - _self_
  - application
  - model: gmm
  - likelihood: auto
  - inference: auto
  - family: auto
  - estimator: auto
  - objective: elbo
  - optimizer: auto
  - scheduler: auto

data:
  path: null # the model's example data
  columns: null
  text: null
  validation: null
  encoding: null
  delimiter: null
  decimal: null
  header: null
  sheet: null
  missing: null
coords: {} # labels for the named axes of your own model

seed: 0
batch_size: null
max_steps: null
max_epochs: null
early_stopping: null
kl_weight: 1.0
kl_warmup: null
free_bits: null
precision: null
draws: null
effort: 1.0 # multiplies what is spent on starts, and on correcting the draws

trainer: # any argument of Lightning's Trainer
  accelerator: null
  devices: null
  num_nodes: null

checkpoint:
  every_steps: null
resume: null
report: true
store_data: null # whether posterior.nc holds the observed values; by default, only those of a single column
optimized_metric: auto # what a sweeper gets: a figure of metrics.json, or a list of them
