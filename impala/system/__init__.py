"""What the package needs from the operating system: processes, signals, the machine, and users' text."""
