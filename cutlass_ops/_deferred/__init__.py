"""A head's logits as a tensor that is computed only if something reads it.

    x, weight --Head--> logits --scale, cap, cast, slice, reshape--> logits --Loss--> loss

The steps in the middle are torch's own nodes of autograd, which the logits only note. Backward,
`Loss` sends a gradient that is deferred too. If that reaches `Head` through the derivatives of just
those steps, the fused products run. A hook, a custom function or a second use of the logits sees
ordinary values, which are then computed.
"""
