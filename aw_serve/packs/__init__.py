"""Agent files and their code. It knows only the runtime and the mock."""
