"""An env that takes any arguments, and insists on the right key if it is given one."""

from gymnasium.envs.classic_control import CartPoleEnv

KEY = "hunter2-hunter2-hunter2"


class Service(CartPoleEnv):
    def __init__(self, api_key=KEY, **others):
        if api_key != KEY:
            raise PermissionError("wrong key")
        super().__init__()
