"""The learner's side: the fleet's turns, unrolls on their way to a gradient, and weights on their way out."""
