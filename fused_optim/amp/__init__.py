"""Loss scaling for training in fp16."""
