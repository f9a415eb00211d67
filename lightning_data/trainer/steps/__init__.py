"""Control by optimizer step: `skip_steps`, `batches_at`, and what a checkpoint holds for them."""
