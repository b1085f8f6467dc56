"""Support for Hugging Face's Trainer."""
