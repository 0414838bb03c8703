_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
mode: max
factor: 0.5
patience: 2 # checks of the objective
