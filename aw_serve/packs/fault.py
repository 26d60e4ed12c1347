class PackFault(Exception):
    """Why a pack can't be used: the file, the key and what to do."""
