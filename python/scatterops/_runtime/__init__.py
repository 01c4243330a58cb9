"""What every family of operations uses: checks, dispatch, autograd, and calls into C."""
