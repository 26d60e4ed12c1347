class PackFault(Exception):
    """Why a pack can't be used: the file, the key and what to do. Each of its `args` is one such fault."""

    def __str__(self) -> str:
        return "; ".join(map(str, self.args))
