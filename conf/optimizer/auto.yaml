_target_: null # bbvi picks the update; or name any optimiser, such as torch.optim.NAdam
