"""The agent's network and the parts that it is made of."""
