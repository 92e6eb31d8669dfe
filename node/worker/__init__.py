"""The child process that runs models. Only this package imports torch."""
