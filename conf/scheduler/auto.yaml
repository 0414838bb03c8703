_target_: null # bbvi sets the rate; or name any scheduler, such as torch.optim.lr_scheduler.OneCycleLR
