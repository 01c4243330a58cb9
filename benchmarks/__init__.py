"""Speed and memory beside PyTorch. A family is a module of rows, listed in `run.ROWS`."""
