name: null # the model's own default
