"""What the readers raise."""


class ReadError(ValueError):
    """An error for a file that cannot be read. `of` puts the file's name in front."""

    def __init__(self, cause: str, line: int = 0) -> None:
        super().__init__(cause)
        self.line = line

    def of(self, name: object) -> "ReadError":
        place = f"{name}, line {self.line}" if self.line else name
        return type(self)(f"{place}: {self}")


class NotALogError(ReadError):
    """An error for a file that is no training log. A search through a folder passes over it."""


class UnknownMetricsError(NotALogError):
    """An error for a file with steps but no known metric. A search mentions such a file."""
