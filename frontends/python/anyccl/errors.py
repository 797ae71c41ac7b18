"""What anyccl raises. The text says what failed, and on which rank and host."""


class Error(RuntimeError):
    """Any failure of anyccl's."""


class ArgumentError(Error, ValueError):
    """An argument or a setting is wrong. Nothing was done."""


class Unsupported(Error, NotImplementedError):
    """anyccl does not do this. Nothing was done."""


class RemoteError(Error):
    """Another rank failed, left or died."""


class Timeout(Error):
    """Start-up or a call waited for longer than the timeout."""
