"""The `vdc` command. Only this package knows the names and sizes of models."""
