class PackFault(Exception):
    """A pack can't be used. Each of `args` is one fault, which names the file, the key and the fix."""

    def __str__(self) -> str:
        return "; ".join(map(str, self.args))
