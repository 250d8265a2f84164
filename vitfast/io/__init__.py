"""Reading users' files and writing ours. Private."""

__all__: list[str] = []
