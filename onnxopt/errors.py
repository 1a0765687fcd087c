"""The errors that onnxopt raises. Each knows the exit status of a command that it ends."""


class OnnxOptError(Exception):
    """Base of every error of ours. Raised itself when a check fails."""

    exit_status = 1


class InvalidInputError(OnnxOptError):
    """A model, spec, tensor or option is wrong. The message names the cause."""

    exit_status = 2


class UnavailableError(OnnxOptError):
    """This machine cannot do what was asked. The message says what it lacks."""

    exit_status = 3
