"""Several processes that share each batch. The leader alone logs and folds."""
