"""Every kind of env, through every path that plays one."""
