_target_: null # bbvi picks the update; or name any torch optimiser, such as torch.optim.NAdam
