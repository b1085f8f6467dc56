"""Everything that recognises a trainer or a wrapper, or that patches a part of torch to work with our optimizers."""
