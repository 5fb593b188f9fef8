"""The files of Samsung's ONE: Circle+, nnpackage, weight-only files and checkpoints."""
