"""A typed function and a fake kernel for each op in `torch.ops.corex`. See docs/ops.md."""
