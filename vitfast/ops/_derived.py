"""The class that version 0.1's pickles of frozen models name."""


class Derived:
    """Was pickled empty, and is dropped on loading."""
