"""Long lists of names, written as text so that they take a few lines."""


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())
