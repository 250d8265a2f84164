"""What every model family is built from. Private: the families' classes are the public surface."""

__all__: list[str] = []
