"""The actor's side: the acting loop, and the host that looks after one machine's actors."""
