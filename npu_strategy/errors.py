"""Errors that the user can mend. Each message names the cause and the fix."""


class UserError(Exception):
    """Shown by the command line as a message, without a traceback."""


class ConfigError(UserError, ValueError):
    """A configuration is invalid, or was applied too late."""


class NPUUnavailableError(UserError, RuntimeError):
    """An NPU was asked for and this process cannot have one."""


class BuildError(UserError, RuntimeError):
    """A part that is compiled on first use could not be built."""
