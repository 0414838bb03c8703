"""Recording a function of tensors once, and replaying its arithmetic alone.

A small model's time goes on `vmap`, autograd and building distributions. A replay is the bare kernels,
each writing into a buffer that was set aside for it. It gives the same bits as the function, so
whether and when something is recorded never shows in a result.
"""
