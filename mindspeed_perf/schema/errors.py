"""Errors that name a cause which the user can fix."""


class UserError(ValueError):
    """The command line prints this as one line, without a traceback."""


class NoRunYet(UserError):
    """A folder is missing or holds no run, as before its job has started."""


class SettingError(UserError):
    """An environment variable holds a value that we do not accept."""
