"""Unrolls on their way from the wire to a minibatch."""
