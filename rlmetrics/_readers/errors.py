"""What the readers raise."""


class ReadError(ValueError):
    """A file cannot be read. Whoever opened it puts its name in front with `of`."""

    def __init__(self, cause: str, line: int = 0) -> None:
        super().__init__(cause)
        self.line = line

    def of(self, name: object) -> "ReadError":
        place = f"{name}, line {self.line}" if self.line else name
        return type(self)(f"{place}: {self}")


class NotALogError(ReadError):
    """The file is no training log. A search through a folder passes over it."""


class UnknownMetricsError(NotALogError):
    """The file has steps, but no known metric. It may be a log, so a search mentions it."""
