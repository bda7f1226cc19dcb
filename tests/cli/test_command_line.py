import subprocess
import sys

# It runs the command, and then prints its own command line as `ps` and as Python libraries see it.
SCRIPT = """
import sys, psutil, impala.cli
impala.cli.main()
print(" ".join(psutil.Process().cmdline()))
print(sys.argv, sys.orig_argv)
"""


def test_a_secret_does_not_stay_on_the_command_line():
    flags = ["--env-arg", "api_key=hunter2", "--env-arg=db={password='hunter2'}", "--env_arg", "size=8"]
    done = subprocess.run([sys.executable, "-c", SCRIPT, "--version", *flags], capture_output=True, text=True)
    assert "hunter2" not in done.stdout
    assert "impala --version --env-arg api_key=<secret> --env-arg=db=<secret> --env_arg size=8" in done.stdout
