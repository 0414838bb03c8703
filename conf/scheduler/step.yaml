_target_: torch.optim.lr_scheduler.StepLR
step_size: 500
gamma: 0.5
