"""Running models in their real runtimes, which only `--check` and `convert` do."""
