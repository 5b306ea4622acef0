"""The command, run in the test's process to save the startup time."""

from click.testing import CliRunner

from agent.cli.main import accelnode


def in_process(*arguments):
    """Runs a command as if into a pipe."""
    return CliRunner().invoke(accelnode, list(map(str, arguments)), catch_exceptions=False)
