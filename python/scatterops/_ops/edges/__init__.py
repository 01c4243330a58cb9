"""Message passing. `graph` has `Edges`, and `functions` the public operations. These call the
operators of `spmm`, for weights by edge or head, and of `messages`, for those by feature."""
