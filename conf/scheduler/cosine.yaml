_target_: torch.optim.lr_scheduler.CosineAnnealingLR
T_max: ${max_steps}
