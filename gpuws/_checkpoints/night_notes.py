"""Nothing needs to be noted any more."""


def note_restored(settings: object, directory: str) -> None:
    pass
